"""Published draft heads. Each records one graph, which is cut into the programs that a step calls."""
