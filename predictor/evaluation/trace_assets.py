"""The trace page's style and script. Nothing from a trace ever goes into either."""

STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --faint: #5d6878; --line: #cfd6df; --paper: #fff;
  --panel: #f4f6f9; --good: #17794a; --good-fill: #d3f1df; --own: #2457c5; --own-fill: #e0e9fd; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e9f0; --faint: #9aa6b6; --line: #465162;
  --paper: #1a2029; --panel: #11151b; --good: #5fd397; --good-fill: #17402c; --own: #8fb2ff;
  --own-fill: #1e3159; } }
* { box-sizing: border-box; }
body { max-width: 76rem; margin: auto; padding: 1rem 1.5rem; background: var(--panel); color: var(--ink);
  font: 15px/1.45 system-ui, sans-serif; }
h1 { font-size: 1.4rem; margin: .3rem 0; overflow-wrap: anywhere; }
h2 { font-size: 1.05rem; margin: 1.2rem 0 0; overflow-wrap: anywhere; }
p { margin: .4rem 0; }
small, .note { color: var(--faint); }
details { margin: .8rem 0; padding: .7rem 1rem; background: var(--paper); border: 1px solid var(--line);
  border-radius: 8px; }
summary, [data-step] { cursor: pointer; }
.panes { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1rem;
  margin: .7rem 0; }
.text, .prompt { position: relative; max-height: 22rem; overflow: auto; padding: .6rem; white-space: pre-wrap;
  overflow-wrap: anywhere; font: 13px/1.55 ui-monospace, monospace; border: 1px solid var(--line);
  border-radius: 6px; }
.prompt { max-height: 9rem; background: var(--panel); }
mark { background: var(--good-fill); color: inherit; }
.text .now { outline: 2px solid var(--own); border-radius: 2px; }
.text .now ~ span { opacity: .7; }
svg { display: block; width: 100%; height: 7.5rem; border-bottom: 1px solid var(--faint); }
svg .all { fill: var(--line); } svg .kept { fill: var(--good); } svg .time { fill: var(--own); }
svg .band { fill: transparent; } svg .now .band { fill: var(--own-fill); }
.axis { display: flex; justify-content: space-between; }
nav { display: flex; gap: .6rem; } nav input { flex: 1; min-width: 0; }
button { font: inherit; padding: .15rem .8rem; }
.tree { display: grid; grid-auto-columns: max-content; gap: 6px 16px; overflow: auto; max-height: 30rem;
  padding: .3rem 0 .6rem; }
.node { position: relative; padding: .15rem .45rem; min-height: 3.7rem; border: 1px solid var(--line);
  border-radius: 6px; line-height: 1.25; }
.node code { white-space: pre; font: 600 13px ui-monospace, monospace; }
.node small { display: block; font-size: 11px; }
.node .target, .node .reason { color: var(--ink); } .node .reason { font-weight: 600; }
.node.kept { background: var(--good-fill); border-color: var(--good); }
.node.own { background: var(--own-fill); border-color: var(--own); }
.node + .node::before, .fork + .node::before { content: ""; position: absolute; right: 100%;
  top: 1.85rem; width: 17px; border-top: 1px solid var(--faint); }
.fork + .node::before { width: 9px; }
.fork { margin: 1.85rem 0 calc(-1.85rem - 8px) -8px; width: 0; border-left: 1px solid var(--faint); }
"""

SCRIPT = """
for (const answer of document.querySelectorAll("details")) {
  const slider = answer.querySelector("input"), panels = answer.querySelectorAll(".step");
  const text = answer.querySelector(".text");
  let shown = 0;
  const go = (step) => {
    slider.value = step;
    panels[shown].hidden = true;
    shown = Number(slider.value);
    panels[shown].hidden = false;
    for (const old of answer.querySelectorAll(".now")) old.classList.remove("now");
    for (const part of answer.querySelectorAll(`[data-step="${shown}"]`)) part.classList.add("now");
    const top = text.children[shown].offsetTop;
    if (top < text.scrollTop || top > text.scrollTop + text.clientHeight - 20) text.scrollTop = top - 40;
  };
  slider.addEventListener("input", () => go(slider.value));
  answer.addEventListener("click", (event) => {
    const target = event.target.closest("[data-step], [data-move]");
    if (!target) return;
    go(target.dataset.step ?? shown + Number(target.dataset.move));
    if (target.dataset.step) slider.focus({ preventScroll: true });
  });
  go(slider.value);
}
"""
