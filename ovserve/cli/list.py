"""List the models in a repository."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from rich.filesize import decimal

from ovserve.cli.model_flags import add_repository_flag
from ovserve.cli.model_graph import repository
from ovserve.store.inventory import folder_size, model_folders
from ovserve.store.repository import CONFIG_FILE, GRAPH_FILE, Config, read_config


def configure(parser: ArgumentParser) -> None:
    add_repository_flag(parser)


def run(arguments: Namespace) -> None:
    store = repository(arguments)
    has_config = (store / CONFIG_FILE).is_file()
    config = read_config(store / CONFIG_FILE) if has_config else Config(graphs={})
    served = dict(config.graphs)
    rows = []
    for name, folder in model_folders(store).items():
        names = [other for other, graph in config.graphs.items() if graph.parent == folder]
        for other in names:
            del served[other]
        rows.append((name, decimal(folder_size(folder)), _state(folder, names)))
    rows += [
        (name, "-", f"listed, {'at' if graph.is_file() else 'but there is no'} {graph}")
        for name, graph in served.items()
    ]
    rows += [(name, "-", f"refused: {reason}") for name, reason in config.refused.items()]
    if not rows:
        print(f"There are no models in {store}. Fetch one with: ovserve pull ORG/NAME")
        return
    width = max(len(name) for name, _, _ in rows)
    print(f"Models in {store}:")
    for name, size, state in rows:
        print(f"{name:{width}}  {size:>9}  {state}")


def _state(folder: Path, names: list[str]) -> str:
    if names:
        return f"listed in {CONFIG_FILE} as {', '.join(names)}"
    return "has a graph" if (folder / GRAPH_FILE).is_file() else "model files only"
