"""What a Python file's text says about its variables, which unlike their values is the same at every launch."""

import ast
import builtins
import contextlib
import linecache
import tokenize
from collections.abc import Mapping
from typing import Any

_READERS = ("get", "items", "keys", "values", "index", "count", "copy", "intersection", "isdisjoint", "issubset")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_read: dict[tuple[str, int, int], tuple["Definitions", object]] = {}


class Definitions:
    """The variables of one file. A scope is a qualified name such as "Judge.__init__", or "" for the module.

    Attributes:
        assigned: By scope and name, the expressions that a variable is set to.
        defaults: Likewise, those of a function's parameters.
        imported: By name, the module and the name that a `from` import takes it from.
        parameters: The scope and name of each parameter.
        kept: By the scope of an `__init__`, the attributes that it sets from its arguments and nothing else.
        rebound: The variables and attributes that are set again while the program runs. An attribute's name has a dot
            before it.
        shared: Likewise, those whose content may be changed, as by `append` or by a function that is given them.
    """

    def __init__(self, text: str) -> None:
        self.assigned: dict[tuple[str, str], list[ast.expr]] = {}
        self.defaults: dict[tuple[str, str], list[ast.expr]] = {}
        self.imported: dict[str, tuple[str, str]] = {}
        self.parameters: set[tuple[str, str]] = set()
        self.kept: dict[str, list[str]] = {}
        self.rebound: set[str] = set()
        self.shared: set[str] = set()
        with contextlib.suppress(SyntaxError, ValueError):  # such as a notebook's cell with a shell command
            self._read(ast.parse(text))

    def _read(self, tree: ast.AST) -> None:
        pending = [(tree, "")]
        while pending:
            node, scope = pending.pop()
            self._note_assignment(node, scope)
            self._note_change(node, scope)
            if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
                scope = f"{scope}.{getattr(node, 'name', '<lambda>')}".lstrip(".")
            pending += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _note_assignment(self, node: ast.AST, scope: str) -> None:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            self.imported |= {alias.asname or alias.name: (module, alias.name) for alias in node.names}
        elif isinstance(node, ast.arguments):
            positional = [*node.posonlyargs, *node.args]
            self.parameters |= {(scope, each.arg) for each in (*positional, *node.kwonlyargs)}
            pairs = zip(reversed(positional), reversed(node.defaults), strict=False)
            for parameter, default in [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                self.defaults.setdefault((scope, parameter.arg), []).extend([default] if default else [])
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: str) -> None:
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for place, each in enumerate(target.elts):
                self._assign(each, values[place] if len(values) == len(target.elts) else value, scope)
        elif isinstance(target, ast.Name):
            self.assigned.setdefault((scope, target.id), []).append(value)
            self.shared.add(_name_of(value))
        elif isinstance(target, ast.Attribute) and _sets_up(target, scope):
            names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
            arguments = {name for name in names - {_name_of(target.value)} if (scope, name) in self.parameters}
            if arguments and all(name == "re" or hasattr(builtins, name) for name in names - arguments):
                self.kept.setdefault(scope, []).append(target.attr)

    def _note_change(self, node: ast.AST, scope: str) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.rebound.update(node.names)
        elif isinstance(node, ast.Attribute):
            if not isinstance(node.ctx, ast.Load) and not _sets_up(node, scope):
                self.rebound.add(_name_of(node))
            if node.attr not in _READERS:
                self.shared.add(_name_of(node.value))
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self.shared.add(_name_of(node))
        elif isinstance(node, ast.Call) and not hasattr(builtins, _name_of(node.func)):
            self.shared.update(map(_name_of, [*node.args, *(keyword.value for keyword in node.keywords)]))


def definitions_in(file: str, namespace: Mapping[str, Any]) -> Definitions:
    """Return those of the file that a module's `namespace` came from. There are none if its text cannot be had.

    It is read once for each import, since a file may be edited while a recipe runs on the code that it had before.
    """
    spec = namespace.get("__spec__")
    if (key := (file, id(namespace), id(spec))) not in _read:
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
        except (OSError, SyntaxError, ValueError):
            text = "".join(linecache.getlines(file))  # A notebook keeps its cells there.
        _read[key] = Definitions(text), (namespace, spec)  # The references keep their ids from being used again.
    return _read[key][0]


def _sets_up(attribute: ast.Attribute, scope: str) -> bool:
    """Return whether it is an attribute of the object that an `__init__` is making, and not of a class."""
    return scope.endswith(".__init__") and isinstance(attribute.value, ast.Name) and attribute.value.id.islower()


def _name_of(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return f".{node.attr}" if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
