"""Finds a row program that its one reader can run while it loads, and says what the reader then computes."""

from dataclasses import dataclass

from vkdelegate.runtime.graph.expr import Expr, Lookup, rewrite, slot
from vkdelegate.runtime.graph.fusion import MAX_KERNEL_POINTERS, Fusion
from vkdelegate.runtime.graph.index import Shape, leaves, substitute
from vkdelegate.runtime.graph.values import (
    MAX_WINDOW,
    Contraction,
    RowProgram,
    Value,
    bind,
    coordinates,
    reads,
)

MAX_STAGES = 2


@dataclass(frozen=True, eq=False)
class Prologue:
    fusion: Fusion
    operand: Value
    stored: Value  # what need not go to memory: `program`, or its epilogue
    program: RowProgram
    body: Expr  # of `operand`, with one read of `program`
    read: Expr

    def program_index(self, index: Shape) -> Shape:
        """Where the operand's element at `index` reads the program."""
        bound = bind(self.operand.shape, index)
        return tuple(substitute(part, lambda leaf: bound.get(leaf, leaf.index)) for part in self.read.indices)

    def element(self, index: Shape) -> Expr:
        """The operand's element, from the window's totals or the line's statistics: see prologue.slang."""
        program = self.program

        def compute(node: Expr) -> Expr:
            if node.kind != "read" or node.detail != program:
                return node
            if program.per_element:
                return program.fill(program.result, node.indices, self.fusion.expand(program.source, node.indices))
            return rewrite(program.result, {}, lambda total: slot("totals[lane]", total.dtype))

        return rewrite(self.body, bind(self.operand.shape, index), compute)


def find_prologue(fusion: Fusion, form: Value, result: Value) -> Prologue | None:
    """For the kernel that computes `form` and stores `result`. A product takes any, and a row program a window."""
    if isinstance(form, Contraction) and not form.norm:
        operand, beside = form.left, fusion.pointers(form.right)
    elif isinstance(form, RowProgram) and form.per_element:
        operand, beside = form.source, frozenset()
    else:
        return None
    candidates = [value for value in fusion.pointers(operand) if isinstance(fusion.form_of(value), RowProgram)]
    if len(candidates) != 1 or not isinstance(operand.numel, int):
        return None
    (stored,) = candidates
    program = fusion.form_of(stored)
    assert isinstance(program, RowProgram)
    beside |= fusion.own_pointers(result) if result is not form else frozenset()
    moved = (fusion.own_pointers(stored) | fusion.own_pointers(program)) - {program}
    if (
        stored in beside
        or not fusion.has_one_reader(stored)
        or not isinstance(program.source.numel, int)
        or not program.source.numel
        or len(program.stages) > MAX_STAGES
        or not (_is_window(program) or (program.per_element and isinstance(form, Contraction)))
        # The reads happen later than they would have, so no write in place may come between.
        or any(fusion.may_change(source) for source in moved)
        or len((moved | beside | fusion.pointers(operand)) - {stored, form}) >= MAX_KERNEL_POINTERS
        or find_prologue(fusion, program, stored)
    ):
        return None

    index = coordinates(operand.shape)
    body = fusion.expand(operand, index)
    if stored is not program:
        body = rewrite(body, {}, lambda node: fusion.compute(stored, node.indices) if node.detail is stored else node)
    found = [read for read in reads(body) if read.detail is program]
    if len(found) != 1 or any(isinstance(leaf, Lookup) for part in found[0].indices for leaf in leaves(part)):
        return None
    # A line has one set of statistics.
    if program.per_element and any(leaves(part) & leaves(index[-1]) for part in found[0].indices[:-1]):
        return None
    return Prologue(fusion, operand, stored, program, body, found[0])


def _is_window(program: RowProgram) -> bool:
    length = program.source.shape[-1]
    return program.is_fold and isinstance(length, int) and length <= MAX_WINDOW
