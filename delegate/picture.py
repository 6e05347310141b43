"""Draws a program as SVG: one line a node, a coloured band a partition, and an arc for each value that skips lines."""

from xml.etree import ElementTree

from vkdelegate.runtime.schema import Partition, ProgramRecord, decode_size, decode_symbols, node_inputs

_LINE, _MARGIN, _WIDTH = 18, 140, 1200
_DEVICE_COLOURS, _HOST_COLOUR = ("#d7ecd9", "#d6e6f7"), "#fbdcc4"


def draw(record: ProgramRecord) -> str:
    symbols, picture = decode_symbols(record.symbols), ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    picture.attrib |= {"font-family": "monospace", "font-size": "12"}
    arcs = ElementTree.Element("g", fill="none", stroke="#555")

    def add(tag: str, text: str = "", **attributes: object) -> None:
        ElementTree.SubElement(picture, tag, {name: str(value) for name, value in attributes.items()}).text = text

    def describe(value: int) -> str:
        shape = record.values[value].shape
        return (
            f"{record.values[value].dtype}[{', '.join(str(decode_size(size, symbols)) for size in shape)}]"
            if shape is not None
            else "?"
        )

    line, partitions, made_at = 0, 0, dict[int, int]()
    for step in record.steps:
        nodes, colour = (
            (step.nodes, _DEVICE_COLOURS[partitions % 2]) if isinstance(step, Partition) else ([step], _HOST_COLOUR)
        )
        add("rect", x=0, y=line * _LINE, width=_WIDTH, height=len(nodes) * _LINE, fill=colour)
        add("text", f"Vulkan {partitions}" if isinstance(step, Partition) else "PyTorch", x=4, y=line * _LINE + 13)
        partitions += isinstance(step, Partition)
        for node in nodes:
            middle = line * _LINE + _LINE // 2
            for start in {made_at[value] for value in node_inputs(node) if value in made_at}:
                bulge = min(70, (middle - start - _LINE) // 4)
                ElementTree.SubElement(
                    arcs,
                    "path",
                    d=f"M{_MARGIN} {start} C{_MARGIN - bulge} {start} {_MARGIN - bulge} {middle} {_MARGIN} {middle}",
                )
            add("circle", cx=_MARGIN, cy=middle, r=3)
            add("text", f"{node.operator} -> {', '.join(map(describe, node.results))}", x=_MARGIN + 10, y=middle + 4)
            add(
                "text",
                "".join(filter(str.isprintable, node.reason or node.module)),
                x=_WIDTH * 0.6,
                y=middle + 4,
                fill="#555",
            )
            made_at.update(dict.fromkeys(node.results, middle))
            line += 1
    picture.append(arcs)
    picture.attrib |= {"width": str(_WIDTH), "height": str(max(1, line) * _LINE)}
    return ElementTree.tostring(picture, encoding="unicode")
