import io
import re
import sys
from types import SimpleNamespace

import pytest

from hydra_optim.training.console import progress, show

TRICKY = "[bold]a[/bold] [/] :smile: $x$ <b> {0} 层"


def test_text_is_shown_as_it_is(capsys):
    text = f"{TRICKY}\n\t{'long ' * 60}end"
    show(text)
    assert capsys.readouterr().out == text + "\n"


def test_control_characters_cannot_steer_the_terminal(capsys):
    show("a\x1b[2Jb\rc")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\rc\n"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("hydra_optim.training.console.time", clock)
    return clock


def test_a_pipe_gets_a_line_for_each_tenth_and_each_score(capsys, monkeypatch, clock):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress(200) as bar:
        for step in range(1, 201):
            clock.now += 0.5
            bar.update(step, loss=1 / step)
            if step == 7:
                bar.scored(step, {"val_accuracy": 0.5})
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 11
    assert lines[0] == "step   7/200  val_accuracy 0.5"
    assert lines[1] == "step  20/200  loss 0.05  0.5 s/step  0:01:30 left"
    assert lines[-1] == "step 200/200  loss 0.005  0.5 s/step  0:00:00 left"


def test_a_slow_resumed_run_speaks_each_minute_of_its_own_pace(capsys, clock):
    with progress(1000, 850) as bar:
        for step in range(851, 854):
            clock.now += 30
            bar.update(step, loss=1)
    assert capsys.readouterr().out == "step  852/1000  loss 1  30 s/step  1:14:00 left\n"


def test_a_terminal_gets_a_bar_and_literal_notes(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    with progress(10) as bar:
        bar.scored(5, {TRICKY: 1})
        bar.update(10, loss=0.25)
    screen = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", terminal.getvalue())
    assert TRICKY in screen
    assert re.search(r"━+ 10/10 loss 0.25 .* s/step", screen)
