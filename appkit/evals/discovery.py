"""Finds a project's evals and their config. It imports them, so it blocks."""

import ast
import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from appkit.errors import ConfigError, DefinitionError, Fault, available
from appkit.evals.definition import Eval, EvalConfig
from appkit.registry.discovery import AGENTS
from appkit.registry.importer import import_file

T = TypeVar("T")

SUFFIX = ".eval.py"
CONFIG = "evals.config.py"

_DEFINES_EVAL = re.compile(rb"^(@|\w+ *= *)[\w.]*define_eval\b", re.MULTILINE)


@dataclass
class EvalFile:
    id: str
    agent: str  # the folder's
    path: Path
    config: EvalConfig  # the agent's
    definition: Eval | ConfigError


def find_evals(root: Path, wanted: str, tags: Collection[str]) -> list[EvalFile]:
    """Load the evals with `wanted` in their id and any of `tags`. A broken file always counts."""
    paths = _eval_paths(root)
    files = [_load(root, name, path) for name, path in paths.items() if wanted in name]
    files += [file for file in _strays(root, files) if wanted in file.id]
    if not (files or paths):
        raise ConfigError(f"No evals in {root}. Add {AGENTS}/<agent>/evals/<name>{SUFFIX}.")
    if not files:
        raise ConfigError(f"No eval has '{wanted}' in its id. {available(paths)}")
    if not tags:
        return files
    broken = [file for file in files if not isinstance(file.definition, Eval)]
    # A broken file may be the one with the tag, and it fails the run anyway.
    if not broken and not _tags(files).issuperset(tags):
        known = _tags(_load(root, name, path) for name, path in paths.items())
        if unknown := [tag for tag in tags if tag not in known]:
            raise ConfigError(f"No eval has the tag {' or '.join(unknown)}. {available(known)}")
    files = [file for file in files if file in broken or _tags([file]).intersection(tags)]
    if not files:
        raise ConfigError(f"No eval with '{wanted}' in its id has the tag {' or '.join(tags)}.")
    return files


def load_config(root: Path, folder: Path) -> EvalConfig:
    path = folder / CONFIG
    if not path.is_file():
        return EvalConfig()
    config = _only(root, path, EvalConfig, "`config = define_eval_config(...)`")
    if folder != root and (config.base_url or config.web_server):
        problem = f"base_url and web_server belong in the {CONFIG} of the project's root."
        raise DefinitionError(Fault(problem, path.relative_to(root)))
    return config


def _eval_paths(root: Path) -> dict[str, Path]:
    paths = {}
    for folder in (root / AGENTS).glob("[!.]*/evals"):
        for path in folder.rglob(f"*{SUFFIX}"):
            inner = path.relative_to(folder)
            if not _is_hidden(inner):
                paths[f"{folder.parent.name}/{inner.as_posix().removesuffix(SUFFIX)}"] = path
    return dict(sorted(paths.items()))


def _tags(files: Iterable[EvalFile]) -> set[str]:
    return {tag for f in files if isinstance(f.definition, Eval) for tag in f.definition.tags}


def _strays(root: Path, loaded: list[EvalFile]) -> Iterator[EvalFile]:
    """Yield, as a broken one, each eval whose file has the wrong name or place."""
    accounted = set(_eval_paths(root).values())
    for file in loaded:
        if isinstance(file.definition, Eval):  # which it may have imported from a neighbour
            code = getattr(inspect.unwrap(file.definition.test), "__code__", None)
            accounted.add(Path(code.co_filename) if code else file.path)
    for path in sorted(set((root / AGENTS).glob("*/**/*.py")) - accounted):
        inner = path.relative_to(root / AGENTS)
        if not _is_hidden(inner) and path.is_file() and _DEFINES_EVAL.search(path.read_bytes()):
            error = ConfigError(
                f"{path.relative_to(root)} is not run. An eval's file goes under its agent's "
                f"evals/ folder, and its name ends in {SUFFIX}."
            )
            yield EvalFile(inner.as_posix(), inner.parts[0], path, EvalConfig(), error)


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _load(root: Path, name: str, path: Path) -> EvalFile:
    agent = name.partition("/")[0]
    config = load_config(root, root / AGENTS / agent / "evals")
    try:
        definition = _only(root, path, Eval, "`@define_eval`")
        tree = ast.parse(path.read_bytes())
        _refuse_shadowing(tree, definition, path.relative_to(root))
        _refuse_idle_lines(tree, path.relative_to(root))
    except DefinitionError as error:
        return EvalFile(name, agent, path, config, error)
    return EvalFile(name, agent, path, config, definition)


def _refuse_shadowing(tree: ast.Module, definition: Eval, source: Path) -> None:
    """Raise if two evals share a name. Python keeps only the second."""
    name = getattr(definition.test, "__name__", None)
    lines = [n.lineno for n in tree.body if isinstance(n, ast.AsyncFunctionDef) and n.name == name]
    if len(lines) > 1:
        problem = f"`{name}` is defined twice. Give each eval a file of its own."
        raise DefinitionError(Fault(problem, source, lines[1]))


def _refuse_idle_lines(tree: ast.Module, source: Path) -> None:
    """Raise if a line looks like a check and is none, as with `t.reply == "Oslo"`."""
    for node in ast.walk(tree):
        match node:
            case ast.Expr(value) if _is_only_a_value(value):
                advice = "Use `assert`, or call an assertion of `t`."
            case ast.Assert(test) if _is_always_true(test):
                advice = "A tuple, a generator or a method is always true."
            case _:
                continue
        raise DefinitionError(Fault(f"this line checks nothing. {advice}", source, node.lineno))


def _is_always_true(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):  # a method that was not called, as in `t.reply.isdigit`
        return node.attr == "succeeded" or (node.attr.startswith("is") and hasattr(str, node.attr))
    return isinstance(node, ast.Tuple | ast.GeneratorExp)


def _is_only_a_value(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.UnaryOp() | ast.GeneratorExp() | ast.Attribute(attr="succeeded"):
            return True
        case ast.Tuple([part, *_]) | ast.BoolOp(values=[*_, part]) | ast.Call(ast.Call() as part):
            return _is_only_a_value(part)
        case ast.Call(ast.Name(name)):
            return name in ("includes", "equals", "matches", "Match", "all", "any")
        case ast.Call(ast.Attribute(attr=name)):
            return name in ("startswith", "endswith")
    return False


def _only(root: Path, path: Path, kind: type[T], spelled: str) -> T:
    found = {id(v): v for v in vars(import_file(root, path)).values() if isinstance(v, kind)}
    if len(found) != 1:
        problem = f"it must have one {spelled}, and has {len(found)}."
        raise DefinitionError(Fault(problem, path.relative_to(root)))
    return found.popitem()[1]
