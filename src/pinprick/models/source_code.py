"""The source tokens of a function, which do not depend on the Python version or on comments."""

import ast
import linecache
import tokenize
from collections.abc import Iterator
from functools import lru_cache
from io import StringIO
from pathlib import Path
from types import CodeType, FunctionType

type _Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_IGNORED_TOKENS = {tokenize.COMMENT, tokenize.NL, tokenize.ENDMARKER}


def read_source_tokens(function: FunctionType) -> list[str] | None:
    """Return None if `function` has no source, or its file was modified after import."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    try:
        definitions, code_objects = _parse_module(source)
    except SyntaxError:
        return None
    # A notebook cell is never edited in place, and is compiled statement by statement.
    if Path(code.co_filename).is_file() and code not in code_objects:
        return None
    matches = [node for node in definitions if _defines_code(node, code)]
    if not matches:
        return None
    # Nested lambdas all contain the innermost one's instructions, and that one starts last.
    definition = max(matches, key=lambda node: node.col_offset)
    text = ast.get_source_segment(source, definition)
    return _split_tokens(f"({text})" if isinstance(definition, ast.Lambda) else f"{text}")


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and every code object nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


@lru_cache(maxsize=16)
def _parse_module(source: str) -> tuple[list[_Definition], set[CodeType]]:
    tree = ast.parse(source)
    node_types = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
    definitions = [node for node in ast.walk(tree) if isinstance(node, node_types)]
    return definitions, set(iter_code_objects(compile(tree, "<source>", "exec", dont_inherit=True)))


def _defines_code(node: _Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = min(item.lineno for item in (node, *node.decorator_list))
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    # Several lambdas can share a line, so the instructions' columns select one.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def _split_tokens(text: str) -> list[str]:
    markers = {tokenize.NEWLINE: "\n", tokenize.INDENT: "<indent>", tokenize.DEDENT: "<dedent>"}
    return [
        markers.get(token.type, token.string)
        for token in tokenize.generate_tokens(StringIO(text).readline)
        if token.type not in _IGNORED_TOKENS
    ]
