// Sphinx marks the words of a search with a rectangle, which hides a figure's text and fails on the icons' titles.
document.querySelectorAll("svg text, svg title").forEach((text) => text.classList.add("nohighlight"));
