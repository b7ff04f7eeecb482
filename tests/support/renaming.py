"""Gives a program's own variables, functions, classes and attributes meaningless names, and keeps every line in place.

It goes by spelling and not by type. So a name stays wherever a library, a string or a keyword argument may refer to it.
"""

import ast
import builtins
import re

# Attributes that the corpus defines, and that a library also looks up or defines. If a renamed script crashes, the name
# in its traceback probably belongs here.
LIBRARY_ATTRIBUTES = {
    *(name for kind in (dict, list, set, str) for name in dir(kind)),
    *("forward", "backward", "step", "train", "set_epoch", "reset_parameters", "world_size", "compute_loss"),
    *("setup", "configure_optimizers", "train_dataloader", "val_dataloader", "training_step", "validation_step"),
    *("state_dict", "load_state_dict", "sampler", "num_workers", "submit"),
}
# These call a subclass's methods with keywords, and read the names of its constructor's parameters.
FRAMEWORKS = {"lightning", "pytorch_lightning", "transformers"}

_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def rename_folder(folder):
    files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    for name, text in renamed(files).items():
        (folder / name).write_text(text)


def renamed(files):
    """The new text of each Python file, given the text of all the program's files by their paths."""
    program = _Program(files)
    return {path: _Rewriter(program, files[path]).rewrite(tree) for path, tree in program.trees.items()}


def _root(node):
    """`a` of `a.b.c`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _members(definition):
    for node in definition.body:
        if isinstance(node, _DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            yield from (each.id for each in ast.walk(node) if isinstance(getattr(each, "ctx", None), ast.Store))


class _Program:
    """Which names are the program's own, and what each becomes."""

    def __init__(self, files):
        self.trees = {path: ast.parse(text) for path, text in files.items() if path.endswith(".py")}
        self.modules = {part for path in self.trees for part in path.removesuffix(".py").split("/")}
        nodes = [node for tree in self.trees.values() for node in ast.walk(tree)]
        self.libraries, self.imported_modules = self._imports(nodes)
        strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        data = [word for path, text in files.items() if path not in self.trees for word in re.findall(r"\w+", text)]
        calls = [node for node in nodes if isinstance(node, ast.Call) and self._keywords_reach_the_program(node)]
        self.looked_up = {
            *(text.lstrip("-").replace("-", "_") for text in strings),  # as argparse spells a flag
            *(part for text in strings if re.fullmatch(r"[\w.*]+", text) for part in text.split(".")),  # a submodule
            *data,
            *(keyword.arg for call in calls for keyword in call.keywords),
        }
        variables, attributes = set(), set()
        for node in nodes:
            match node:
                case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                    variables.add(name)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    attributes.add(name)
                case ast.ClassDef():
                    attributes.update(_members(node))
            if isinstance(node, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs)) and node.name:
                variables.add(node.name)
        self.variables = variables - {*self.libraries, *self.imported_modules, *dir(builtins), "self", "cls"}
        hooks = (
            {name for name in attributes if name.startswith("on_")} if FRAMEWORKS & {*self.libraries.values()} else ()
        )
        self.attributes = attributes - {*LIBRARY_ATTRIBUTES, *hooks, *self.looked_up}
        names = sorted(name for name in variables | attributes if not name.startswith("__"))
        self.new_names = {name: f"zq{number}" for number, name in enumerate(names)}

    def _imports(self, nodes):
        """The package of each name that is imported from a library, and the names of the program's own modules."""
        libraries, modules = {}, set()
        for node in nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                name = alias.asname or alias.name.partition(".")[0]
                if package not in self.modules and not getattr(node, "level", 0):
                    libraries[name] = package
                elif alias.name.rpartition(".")[2] in self.modules:
                    modules.add(name)
        return libraries, modules

    def _keywords_reach_the_program(self, call):
        return _root(call.func) not in self.libraries or ast.unparse(call.func).endswith(
            ("partial", "replace", "Namespace")
        )


class _Rewriter:
    def __init__(self, program, text):
        self._program, self._lines = program, text.encode().splitlines(keepends=True)
        self._edits = []  # the start and the end in bytes, and the new text

    def rewrite(self, tree):
        self._visit(tree, self._program.variables, None)
        text = b"".join(self._lines)
        for start, end, new in sorted(self._edits, reverse=True):
            text = text[:start] + new.encode() + text[end:]
        assert ast.dump(ast.parse(text)) == ast.dump(tree), "the text and the tree were renamed differently"
        return text.decode()

    def _visit(self, node, variables, owner):
        """`variables` may be renamed here. `owner` is the class in whose body the node is, if not inside a method."""
        program, first_edit = self._program, len(self._edits)
        members = set(_members(owner)) if owner else set()
        bound = (variables - members) | (program.attributes & members)
        match node:
            case ast.Name():
                self._rename(node, "id", bound)
            case ast.arg():
                self._rename(node, "arg", variables)
            case ast.alias():
                self._rename(node, "name", variables if (node.asname or node.name) not in program.libraries else ())
            case ast.Attribute() if _root(node) not in program.libraries:
                of_module = isinstance(node.value, ast.Name) and node.value.id in program.imported_modules
                self._rename(node, "attr", program.variables if of_module else program.attributes, is_last=True)
            case ast.Global() | ast.Nonlocal():
                node.names = [self._replace(node, name) if name in variables else name for name in node.names]
            case ast.ExceptHandler() | ast.MatchAs():
                self._rename(node, "name", variables)
        outer = variables
        if isinstance(node, _FUNCTIONS):
            variables = variables - self._kept_parameters(node, owner)
        if isinstance(node, _DEFINITIONS):
            self._rename(node, "name", bound)
        inner_owner = node if isinstance(node, ast.ClassDef) else None if isinstance(node, _FUNCTIONS) else owner
        defaults = [*node.args.defaults, *node.args.kw_defaults] if isinstance(node, _FUNCTIONS) else []
        for child in self._children(node):
            self._visit(child, outer if child in defaults else variables, inner_owner)
        if isinstance(node, ast.JoinedStr):  # before Python 3.12, the positions inside one can be wrong
            newlines = "\n" * (node.end_lineno - node.lineno)
            text = f"({ast.unparse(node)}{newlines})" if newlines else ast.unparse(node)
            self._edits[first_edit:] = [(*self._span(node), text)]

    @staticmethod
    def _children(node):
        for child in ast.iter_child_nodes(node):
            yield from ast.iter_child_nodes(child) if isinstance(child, ast.arguments) else [child]

    def _kept_parameters(self, function, owner):
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        packages = {self._program.libraries.get(_root(base)) for base in owner.bases} if owner else set()
        is_frameworks = packages & FRAMEWORKS and function.name not in self._program.attributes - {"__init__"}
        return parameters if is_frameworks else parameters & self._program.looked_up

    def _rename(self, node, field, allowed, is_last=False):
        if getattr(node, field) in allowed:
            setattr(node, field, self._replace(node, getattr(node, field), is_last))

    def _replace(self, node, name, is_last=False):
        """Edit the first or the last mention of a name in a node's text, and return the new name."""
        new, (start, end) = self._program.new_names.get(name, name), self._span(node)
        found = [*re.compile(rf"\b{name}\b".encode()).finditer(b"".join(self._lines), start, end)]
        self._edits += [(*match.span(), new) for match in (found[-1:] if is_last else found[:1])]
        return new

    def _span(self, node):
        ends = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return [sum(map(len, self._lines[: line - 1])) + column for line, column in ends]
