"""Checks that imports point down the layers, that no modules import each other, and that only `net` holds a socket."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "rawproxy"
LAYERS = [
    *("__main__", "cli", "tools", "process", "admin", "gateway", "routing", "quota", "credentials", "observe"),
    *("config", "shared_table", "http", "net", "flush", "llm", "pump", "wire"),
]
PURE_LAYERS = {"routing", "flush", "llm", "wire"}
IMPURE_MODULES = {"asyncio", "uvloop", "ssl", "selectors", "time", "datetime", "threading"}


def imports(path: Path) -> Iterator[tuple[int, str]]:
    """Those for typing alone, and those inside functions, too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module}.{alias.name}") for alias in node.names)


def objection(layer: str, module: str) -> str | None:
    top, below, *_ = [*module.split("."), ""]
    if not top:
        return "imports are absolute"
    if top == "rawproxy" and below in LAYERS[: LAYERS.index(layer)]:
        return f"{layer} is below {below}"
    if top == "socket" and layer != "net":
        return "only net holds a socket"
    if top in IMPURE_MODULES and layer in PURE_LAYERS:
        return f"{layer} touches no socket, loop or clock"
    return None


def layer_faults(paths: list[Path]) -> list[str]:
    return [
        f"{path}:{line}: imports {module}, but {reason}"
        for path in paths
        if (layer := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__"
        for line, module in imports(path)
        if (reason := objection(layer, module))
    ]


def cycle_faults(paths: list[Path]) -> list[str]:
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {
        module: {name if name in modules else name.rpartition(".")[0] for _, name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [f"these import each other in a circle: {' <- '.join(error.args[1])}"]
    return []


def main() -> int:
    paths = sorted(PACKAGE.rglob("*.py"))
    faults = layer_faults(paths) + cycle_faults(paths)
    print("\n".join(faults) or "Imports keep to the layers, and form no cycle.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
