"""What a function's bytecode can read and write, found without running it.

Every branch counts, taken or not, and so do the functions that are defined inside it. Only the
making of an error that is then raised is left out.
"""

import dis
import itertools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# The starts of the names of instructions that touch only the frame's own values. Each release of
# Python brings new ones, and the audit reports those until they are listed.
_LOCAL = (
    "BINARY_", "BUILD_", "CALL", "CLEANUP_THROW", "COMPARE_OP", "CONTAINS_OP", "CONVERT_VALUE",
    "COPY", "DELETE_FAST", "DELETE_SUBSCR", "DICT_", "END_", "FOR_ITER", "FORMAT_", "GET_ITER",
    "GET_LEN", "GET_YIELD_FROM_ITER", "IS_OP", "JUMP", "KW_NAMES", "LIST_", "LOAD_ASSERTION_ERROR",
    "LOAD_CLOSURE", "LOAD_COMMON_CONSTANT", "LOAD_CONST", "LOAD_DEREF", "LOAD_FAST",
    "LOAD_SMALL_INT", "LOAD_SPECIAL", "MAKE_", "MAP_ADD", "MATCH_SEQUENCE", "NOP", "NOT_TAKEN",
    "POP_", "PRECALL", "PUSH_", "RERAISE", "RESUME", "RETURN_", "SEND", "SET_", "STORE_DEREF",
    "STORE_FAST", "STORE_SLICE", "STORE_SUBSCR", "SWAP", "TO_BOOL", "UNARY_", "UNPACK_",
    "BEFORE_WITH", "WITH_EXCEPT_START", "YIELD_VALUE",
)  # fmt: skip
_IN_WORDS = {
    "CHECK_EXC_MATCH": "catches an exception",
    "IMPORT_NAME": "imports a module",
    "LOAD_BUILD_CLASS": "defines a class",
    "STORE_GLOBAL": "sets a global variable",
}
_COMPUTED_NAME = "reads an attribute by a computed name"
WITHOUT_EFFECT = (_IN_WORDS["CHECK_EXC_MATCH"], _IN_WORDS["LOAD_BUILD_CLASS"], _COMPUTED_NAME)
_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_WRITES = ("STORE_ATTR", "DELETE_ATTR")
_CALLS = ("PRECALL", "CALL")
_SIMPLE = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT")
_ADDERS = ("add", "setdefault")
_ASSIGNMENTS = (*_WRITES, "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF")
# For each name, operator and instruction that can edit a container, a method that it must have.
_EDITS = {
    **{name: name for name in (
        *_ADDERS, "append", "appendleft", "clear", "difference_update", "discard", "extend",
        "extendleft", "insert", "intersection_update", "move_to_end", "pop", "popitem", "popleft",
        "remove", "reverse", "rotate", "sort", "subtract", "symmetric_difference_update", "update",
    )},
    **dict.fromkeys((
        "DELETE_SUBSCR", "STORE_SLICE", "STORE_SUBSCR", "__delitem__", "__setitem__", "delitem",
        "setitem", "heapify", "heappop", "heappush", "heappushpop", "heapreplace", "insort",
        "insort_left", "insort_right", "shuffle",
    ), "__setitem__"),
    "+=": "__iadd__", "iadd": "__iadd__", "*=": "__imul__", "imul": "__imul__", "|=": "__ior__",
    "-=": "__isub__", "&=": "__iand__", "^=": "__ixor__",
}  # fmt: skip
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Line(NamedTuple):
    """A line of source, as a message shows it."""

    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        place = f"{self.file}, line {self.number}"
        return f"{place}: {text}" if text else place


class Path(NamedTuple):
    """A global or an enclosing function's variable, and the attributes read from it in a row."""

    is_global: bool
    names: tuple[str, ...]
    line: Line


class Attribute(NamedTuple):
    """One read or write of an attribute in a function's code."""

    name: str
    is_of_self: bool
    is_written: bool
    line: Line


@dataclass
class Reading:
    """What one function can do.

    Attributes:
        codes: The function's code, and all code defined inside it.
        unknown: What it does that no guard can cover, in words.
        lookups: Each `getattr` or `hasattr`, with its name if that is written out.
        identities: Where it uses `is` on something other than a constant.
    """

    codes: list[CodeType] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    attributes: list[Attribute] = field(default_factory=list)
    unknown: list[tuple[str, Line]] = field(default_factory=list)
    lookups: list[str | None] = field(default_factory=list)
    identities: list[Line] = field(default_factory=list)


class Chain(NamedTuple):
    """A name and the attributes read from it in a row.

    `root` is "global", "enclosed" or "import". The name of an import is that of a module, with the
    dots of a relative one. `is_filled` says that the code then adds an entry to what it has read.
    """

    root: str
    names: tuple[str, ...]
    is_filled: bool = False


class Mentions(NamedTuple):
    """The names that one code object uses, leaving out the code that is defined inside it.

    Attributes:
        attributes: Those that it reads or writes, and each string that could be given to `getattr`.
        assigned: The attributes, globals and enclosed variables that it sets or deletes.
        edits: It can change only a container that has one of these methods.
    """

    chains: tuple[Chain, ...]
    attributes: frozenset[str]
    assigned: frozenset[str]
    edits: frozenset[str]


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    steps = _without_errors(code)
    chains: list[Chain] = []
    imported: dict[str, tuple[str, ...]] = {}  # what each local variable was imported as
    module = ""
    for index, step in enumerate(steps):
        after = steps[index + 1 : index + 16]
        local = step.argval[-1] if step.opname.count("FAST") == 2 else step.argval
        if step.opname == "IMPORT_NAME":
            module = "." * steps[index - 2].argval + step.argval
            imported[after[0].argval] = (module.partition(".")[0],)
        elif step.opname == "IMPORT_FROM":
            imported[after[0].argval] = module, step.argval
        elif step.opname == "LOAD_GLOBAL":
            chains.append(_chain("global", (step.argval,), after))
        elif step.opname == "LOAD_DEREF" and local in code.co_freevars:
            chains.append(_chain("enclosed", (local,), after))
        elif step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and local in imported:
            chains.append(_chain("import", imported[local], after))
    assigned = frozenset(step.argval for step in steps if step.opname in _ASSIGNMENTS)
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    named = (step.argval for step in steps if step.opname in (*_READS, *_WRITES))
    attributes = frozenset((*strings, *named))
    ways = (step.argrepr if step.opname == "BINARY_OP" else step.opname for step in steps)
    edits = frozenset(_EDITS[way] for way in (*code.co_names, *ways) if way in _EDITS)
    return Mentions(tuple(dict.fromkeys(chains)), attributes, assigned, edits)


def _chain(root: str, names: tuple[str, ...], after: list[dis.Instruction]) -> Chain:
    reads = _attribute_reads(after)
    names += tuple(step.argval for step in reads)
    if reads and names[-1] in _ADDERS:
        return Chain(root, names[:-1], True)
    following = [step.opname for step in after[len(reads) :]]
    return Chain(root, names, following[1:2] == ["STORE_SUBSCR"])


def read(code: CodeType) -> Reading:
    return _read(code, code.co_filename)  # code objects from two files can be equal


@lru_cache(maxsize=1024)
def _read(outermost: CodeType, file: str) -> Reading:
    reading = Reading(list(_nested(outermost)))
    for code in reading.codes:
        steps = _without_errors(code)
        for index, step in enumerate(steps):
            line = Line(file, _line_of(step) or code.co_firstlineno)
            before, after = steps[max(index - 1, 0)], steps[index + 1 : index + 16]
            is_outer = step.opname.endswith("_DEREF") and step.argval in outermost.co_freevars
            if step.opname == "LOAD_GLOBAL" and step.argval in ("getattr", "hasattr"):
                _note_lookup(reading, after, line)
            elif step.opname == "LOAD_GLOBAL" and step.argval == "type" and _is_of_self(after):
                pass
            elif step.opname == "LOAD_GLOBAL" or (is_outer and step.opname == "LOAD_DEREF"):
                names = (step.argval, *(each.argval for each in _attribute_reads(after)))
                reading.paths.append(Path(not is_outer, names, line))
            elif is_outer:
                reading.unknown.append((f"sets the outer variable {step.argval}", line))
            elif step.opname in (*_READS, *_WRITES):
                is_written = step.opname in _WRITES
                reading.attributes.append(
                    Attribute(step.argval, _is_self(before), is_written, line)
                )
            elif step.opname == "IS_OP" and before.opname != "LOAD_CONST":
                reading.identities.append(line)
            elif step.opname == "POP_TOP" and before.opname == "PUSH_EXC_INFO":  # a bare `except`
                reading.unknown.append((_IN_WORDS["CHECK_EXC_MATCH"], line))
            elif not step.opname.startswith(_LOCAL):
                what = _IN_WORDS.get(step.opname, f"uses the instruction {step.opname}")
                reading.unknown.append((what, line))
    return reading


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


def _line_of(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0


def _without_errors(code: CodeType) -> list[dis.Instruction]:
    """A message may name anything, since code that catches the error fails the audit."""
    steps: list[dis.Instruction] = []
    for step in dis.get_instructions(code):
        if step.opname == "RAISE_VARARGS":
            while (
                steps and steps[-1].opcode not in _JUMPS and _line_of(steps[-1]) >= _line_of(step)
            ):
                if steps.pop().is_jump_target:
                    break
        elif step.opname != "EXTENDED_ARG":
            steps.append(step)
    return steps


def _attribute_reads(steps: list[dis.Instruction]) -> list[dis.Instruction]:
    return list(itertools.takewhile(lambda step: step.opname in _READS, steps))


def _is_self(step: dis.Instruction) -> bool:
    name = step.argval[-1] if step.opname.count("FAST") == 2 else step.argval  # two in one
    return ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") and name == "self"


def _is_of_self(arguments: list[dis.Instruction]) -> bool:
    return len(arguments) > 1 and _is_self(arguments[0]) and arguments[1].opname in _CALLS


def _note_lookup(reading: Reading, arguments: list[dis.Instruction], line: Line) -> None:
    """A name that is written out is an attribute like any other. One that is computed is allowed
    only on `self`, whose attributes are all watched."""
    holder, *steps = (each for each in arguments if each.opname != "PUSH_NULL")
    match steps[len(_attribute_reads(steps)) :]:
        case [name, *rest] if (
            holder.opname.startswith(_SIMPLE)
            and name.opname == "LOAD_CONST"
            and isinstance(name.argval, str)
            and _ends_lookup(rest)
        ):
            reading.lookups.append(name.argval)
            is_of_self = _is_self(holder) and steps[0] is name
            reading.attributes.append(Attribute(name.argval, is_of_self, False, line))
        case _ if _is_self(holder):
            reading.lookups.append(None)
        case _:
            reading.unknown.append((_COMPUTED_NAME, line))


def _ends_lookup(steps: list[dis.Instruction]) -> bool:
    """Whether the call comes next, or after a simple default."""
    count = 2
    if steps and steps[0].opname.startswith(_SIMPLE):
        count, steps = 3, steps[1 + len(_attribute_reads(steps[1:])) :]
    return bool(steps) and steps[0].opname in _CALLS and steps[0].arg == count
