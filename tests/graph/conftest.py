import pytest

from streamrec import graph


@pytest.fixture(scope="package")
def corpus_graphs(corpus, expected):
    """Loaded once: one of them is 73 MB of text."""
    return {path: graph.load(corpus / path) for path in expected["graphs"]}
