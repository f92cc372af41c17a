"""Draws a plan as a Mermaid flowchart."""

from ovserve.graph.plan import Plan


def mermaid(plan: Plan) -> str:
    """Streams are solid arrows, back edges thick ones, and side packets dotted."""
    ids = {node.name: f"n{number}" for number, node in enumerate(plan.nodes)}
    lines = []
    for node in plan.nodes:
        label = "<br>".join(map(_text, dict.fromkeys([node.name, node.calculator])))
        lines.append(f'{ids[node.name]}["{label}"]')

    ends: dict[tuple[str, bool, str], str] = {}

    def end(role: str, side_packet: bool, name: str) -> str:
        if (role, side_packet, name) not in ends:
            ends[role, side_packet, name] = f"{role}{len(ends)}"
            lines.append(f'{ends[role, side_packet, name]}(["{_text(name)}"])')
        return ends[role, side_packet, name]

    for edge in plan.edges:
        source = ids[edge.source] if edge.source else end("input", edge.side_packet, edge.name)
        target = ids[edge.target] if edge.target else end("output", edge.side_packet, edge.name)
        arrow = "-.->" if edge.side_packet else "==>" if edge.back_edge else "-->"
        label = f'|"{_text(edge.name.rpartition("/")[2])}"|' if edge.source and edge.target else ""
        lines.append(f"{source} {arrow}{label} {target}")
    return "flowchart TD\n" + "".join(f"    {line}\n" for line in lines)


def _text(name: str) -> str:
    """Entity codes keep a name from being read as Mermaid, Markdown or HTML."""
    return "".join(
        c if c.isalnum() or c in " /" or (c == "_" and _within_word(name, at)) else f"#{ord(c)};"
        for at, c in enumerate(name)
    )


def _within_word(name: str, at: int) -> bool:
    return name[at - 1 : at].isalnum() and name[at + 1 : at + 2].isalnum()
