import pytest

from tests.forked import run_forked


@pytest.mark.slow
def test_a_forked_script_is_fresh_and_can_fail():
    script = "import os, sys; print('tfops' in sys.modules, sys.argv[1:], os.environ['WORD'])"
    assert run_forked("-c", script, 1, WORD="a") == "False ['1'] a\n"
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_forked("-c", "1 / 0")
