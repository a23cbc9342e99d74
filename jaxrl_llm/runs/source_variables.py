"""Reads from a Python file's text how its variables are defined, and which of them the program changes.

A variable's value may differ at each launch, but its definition does not, so `function_digests` hashes definitions.
"""

import ast
import builtins
import contextlib
import linecache
import tokenize
from collections.abc import Mapping

# Calling one of these methods does not change a list, dict or set.
_READ_ONLY = ("get", "items", "keys", "values", "index", "count", "copy", "intersection", "isdisjoint", "issubset")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_cache: dict[tuple[str, int, int], tuple["Definitions", object]] = {}


class Definitions:
    """The variables of one file. A scope is a qualified name such as "Judge.__init__", or "" for the module.

    Attributes:
        assigned: The expressions that each variable is set to, by scope and name.
        defaults: The default of each function parameter, by scope and name.
        imported: The module and the original name of each name that a `from` import binds.
        parameters: The scope and name of each function parameter.
        init_attributes: The attributes that an `__init__` computes from its arguments alone, by its scope.
        rebound: The variables and attributes that are set again while the program runs. An attribute's name has a dot
            before it.
        mutable: The variables and attributes whose content may change, as by `append` or in a function that is given
            them. They are named as in `rebound`.
    """

    def __init__(self, text: str) -> None:
        self.assigned: dict[tuple[str, str], list[ast.expr]] = {}
        self.defaults: dict[tuple[str, str], list[ast.expr]] = {}
        self.imported: dict[str, tuple[str, str]] = {}
        self.parameters: set[tuple[str, str]] = set()
        self.init_attributes: dict[str, list[str]] = {}
        self.rebound: set[str] = set()
        self.mutable: set[str] = set()
        with contextlib.suppress(SyntaxError, ValueError):  # A notebook's cell may hold a shell command.
            self._visit(ast.parse(text))

    def _visit(self, tree: ast.AST) -> None:
        """Visit the nodes in source order, without recursion."""
        pending = [(tree, "")]
        while pending:
            node, scope = pending.pop()
            self._note_assignment(node, scope)
            self._note_change(node, scope)
            if isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
                scope = f"{scope}.{getattr(node, 'name', '<lambda>')}".lstrip(".")
            pending += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _note_assignment(self, node: ast.AST, scope: str) -> None:
        """Record an import, a function's parameters or an assignment."""
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            self.imported |= {alias.asname or alias.name: (module, alias.name) for alias in node.names}
        elif isinstance(node, ast.arguments):
            positional = [*node.posonlyargs, *node.args]
            self.parameters |= {(scope, parameter.arg) for parameter in (*positional, *node.kwonlyargs)}
            pairs = zip(reversed(positional), reversed(node.defaults), strict=False)
            for parameter, default in [*pairs, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]:
                self.defaults.setdefault((scope, parameter.arg), []).extend([default] if default else [])
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                self._assign(target, node.value, scope)

    def _assign(self, target: ast.expr, value: ast.expr, scope: str) -> None:
        """Record one target of an assignment, which may be a tuple, a variable or an attribute."""
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else []
            for index, element in enumerate(target.elts):
                self._assign(element, values[index] if len(values) == len(target.elts) else value, scope)
        elif isinstance(target, ast.Name):
            self.assigned.setdefault((scope, target.id), []).append(value)
            self.mutable.add(_name_of(value))
        elif isinstance(target, ast.Attribute) and _is_set_in_init(target, scope):
            names = {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}
            arguments = {name for name in names - {_name_of(target.value)} if (scope, name) in self.parameters}
            if arguments and all(name == "re" or hasattr(builtins, name) for name in names - arguments):
                self.init_attributes.setdefault(scope, []).append(target.attr)

    def _note_change(self, node: ast.AST, scope: str) -> None:
        """Record a node that may rebind a variable or change its content."""
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.rebound.update(node.names)
        elif isinstance(node, ast.Attribute):
            if not isinstance(node.ctx, ast.Load) and not _is_set_in_init(node, scope):
                self.rebound.add(_name_of(node))
            if node.attr not in _READ_ONLY:
                self.mutable.add(_name_of(node.value))
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self.mutable.add(_name_of(node))
        elif isinstance(node, ast.Call) and not hasattr(builtins, _name_of(node.func)):
            self.mutable.update(map(_name_of, [*node.args, *(keyword.value for keyword in node.keywords)]))


def definitions_in(file: str, namespace: Mapping[str, object]) -> Definitions:
    """Return the definitions in the file that a module's `namespace` came from, or none if it cannot be read.

    The file is read once for each import, because it may be edited while a recipe still runs the earlier code.
    """
    spec = namespace.get("__spec__")
    key = (file, id(namespace), id(spec))
    if key not in _cache:
        try:
            with tokenize.open(file) as stream:
                text = stream.read()
        except (OSError, SyntaxError, ValueError):
            text = "".join(linecache.getlines(file))  # A notebook keeps its cells there.
        _cache[key] = Definitions(text), (namespace, spec)  # The references keep their ids from being used again.
    return _cache[key][0]


def _is_set_in_init(attribute: ast.Attribute, scope: str) -> bool:
    """Return whether an attribute belongs to the object that an `__init__` is making, and not to a class."""
    return scope.endswith(".__init__") and isinstance(attribute.value, ast.Name) and attribute.value.id.islower()


def _name_of(node: ast.expr) -> str:
    """Return "x" for `x` or `x[0]`, ".y" for `x.y`, and "" for any other expression."""
    while isinstance(node, ast.Subscript):
        node = node.value
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
