"""The allow-list of opcodes: those whose reads and effects the recorder accounts for.

Code with any other instruction is refused, so a new release of Python costs speed until its
opcodes have been read and sorted into these groups.
"""

import dis
from types import CodeType

from ostinato.diagnostics import Source, Unsupported


def _group(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These name a variable or an attribute, and `names.py` notes each.
LOADS_GLOBAL = _group("LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS")
STORES_GLOBAL = _group("STORE_GLOBAL DELETE_GLOBAL STORE_NAME DELETE_NAME")
LOADS_CELL = _group("LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF")
STORES_CELL = _group("STORE_DEREF DELETE_DEREF")
LOADS_LOCAL = _group("LOAD_FAST LOAD_FAST_CHECK")
LOADS_ATTRIBUTE = _group("LOAD_ATTR LOAD_METHOD")
STORES_ATTRIBUTE = _group("STORE_ATTR DELETE_ATTR")
FINDS_ATTRIBUTE = _group("LOAD_SUPER_ATTR IMPORT_FROM")
_NAME_OTHERWISE = _group("IMPORT_NAME MATCH_CLASS")

PADDING = _group("EXTENDED_ARG NOP CACHE")
CALLS = _group("PRECALL CALL CALL_KW CALL_FUNCTION_EX")
#: The next instruction does not run after these.
ENDS_A_BLOCK = _group(
    "RETURN_VALUE RETURN_CONST RAISE_VARARGS RERAISE"
    " JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT"
)

# These touch only the frame.
_LOCAL = _group(
    """
    RESUME POP_TOP PUSH_NULL COPY SWAP KW_NAMES LOAD_CONST LOAD_ASSERTION_ERROR LOAD_LOCALS
    STORE_FAST DELETE_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING LIST_APPEND
    LIST_TO_TUPLE RETURN_GENERATOR YIELD_VALUE END_FOR END_SEND PUSH_EXC_INFO POP_EXCEPT
    LOAD_BUILD_CLASS SETUP_ANNOTATIONS ASYNC_GEN_WRAP IS_OP POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE
    """
)
# These reach their operands only through special methods, and those of an operand are guarded.
_THROUGH_SPECIAL_METHODS = _group(
    """
    UNARY_POSITIVE UNARY_NEGATIVE UNARY_NOT UNARY_INVERT TO_BOOL BINARY_OP COMPARE_OP CONTAINS_OP
    BINARY_SUBSCR STORE_SUBSCR DELETE_SUBSCR BINARY_SLICE STORE_SLICE GET_LEN GET_ITER FOR_ITER
    GET_YIELD_FROM_ITER SEND CLEANUP_THROW UNPACK_SEQUENCE UNPACK_EX BUILD_SET BUILD_MAP
    BUILD_CONST_KEY_MAP SET_ADD MAP_ADD LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE
    FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE MATCH_MAPPING MATCH_SEQUENCE
    MATCH_KEYS BEFORE_WITH WITH_EXCEPT_START CHECK_EXC_MATCH CHECK_EG_MATCH PREP_RERAISE_STAR
    GET_AWAITABLE GET_AITER GET_ANEXT BEFORE_ASYNC_WITH END_ASYNC_FOR JUMP_IF_FALSE_OR_POP
    JUMP_IF_TRUE_OR_POP POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE
    CALL_INTRINSIC_1 CALL_INTRINSIC_2
    """
)
_KNOWN = frozenset().union(
    *(LOADS_GLOBAL, STORES_GLOBAL, LOADS_CELL, STORES_CELL, LOADS_LOCAL, LOADS_ATTRIBUTE),
    *(STORES_ATTRIBUTE, FINDS_ATTRIBUTE, _NAME_OTHERWISE, PADDING, CALLS, ENDS_A_BLOCK),
    *(_LOCAL, _THROUGH_SPECIAL_METHODS),
)
_IMPURE_INTRINSICS = _group("INTRINSIC_PRINT INTRINSIC_IMPORT_STAR")


def known_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code`. Raise `Unsupported` if one is not on the list."""
    found = list(dis.get_instructions(code))
    for instruction in found:
        name = instruction.opname
        is_impure = "INTRINSIC" in name and instruction.argrepr in _IMPURE_INTRINSICS
        if name not in _KNOWN or is_impure:
            line = (instruction.positions and instruction.positions.lineno) or code.co_firstlineno
            raise Unsupported(
                f"it runs the instruction {name}, whose effects the recorder does not know",
                Source(code.co_filename, line),
            )
    return found
