"""Two threads may parse source at once while the cases run."""

import ast
import gc
import threading

from llmconform.suites.driver.ast_lock import lock_ast_parse

SOURCE = "value = [1, (2, {3: 4})]\n" * 2000


def parse_from_depth(depth):
    return parse_from_depth(depth - 1) if depth else ast.parse("other = 1")


def test_a_collection_that_lets_another_thread_parse_does_no_harm():
    others = []

    def let_another_parse(phase, _details):
        if not others:
            others.append(threading.Thread(target=parse_from_depth, args=[5]))
            others[0].start()
            others[0].join(0.1)

    undo = lock_ast_parse()
    gc.collect()
    gc.callbacks.append(let_another_parse)
    try:
        assert len(ast.parse(SOURCE).body) == 2000
        gc.collect()
    finally:
        gc.callbacks.remove(let_another_parse)
        undo()
    others[0].join()


def test_a_collection_that_parses_in_the_same_thread_does_no_harm():
    def parse(phase, _details):  # as a finalizer does when it logs a traceback
        parse_from_depth(5)

    undo = lock_ast_parse()
    gc.callbacks.append(parse)
    try:
        assert len(ast.parse(SOURCE).body) == 2000
    finally:
        gc.callbacks.remove(parse)
        undo()
    assert gc.isenabled()
