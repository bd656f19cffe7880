"""The source stays easy to find one's way in: no tangle of imports, and no crowded folder."""

from collections import Counter
from pathlib import Path

import grimp

ROOT = Path(__file__).parent.parent
MAX_FILES_IN_CIRCLE = 3
MAX_FILES_IN_FOLDER = 16
SOURCE_SUFFIXES = {".py", ".js", ".css", ".html", ".sh"}


def large_circles(graph):
    """The groups of too many modules in which each imports every other, directly or not."""
    imported = {module: imported_by(graph, module) for module in graph.modules}
    circles = {
        frozenset(other for other in imported[module] if module in imported[other]) for module in imported
    }
    return [sorted(circle) for circle in circles if len(circle) > MAX_FILES_IN_CIRCLE]


def imported_by(graph, module):
    found, pending = set(), [module]
    while pending:
        new = graph.find_modules_directly_imported_by(pending.pop()) - found
        found |= new
        pending += new
    return found


def test_no_circle_of_imports_is_large():
    graph = grimp.build_graph("tidegate", exclude_type_checking_imports=False, cache_dir=None)
    assert large_circles(graph) == []


def test_small_circles_that_share_a_file_count_as_one():
    graph = grimp.ImportGraph()
    for importer, imported in ("ab", "bc", "ca", "cd"):
        graph.add_import(importer=importer, imported=imported)
    assert large_circles(graph) == []
    graph.add_import(importer="d", imported="c")
    assert large_circles(graph) == [["a", "b", "c", "d"]]


def test_no_folder_is_crowded():
    files = [path for top in ("src", "tests", "benchmarks") for path in (ROOT / top).rglob("*")]
    counts = Counter(path.parent.relative_to(ROOT) for path in files if path.suffix in SOURCE_SUFFIXES)
    assert Path("src/tidegate") in counts
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES_IN_FOLDER} == {}
