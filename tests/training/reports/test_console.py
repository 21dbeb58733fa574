import io
import re
import sys

from hydra_optim.training.reports.console import progress, show

TRICKY = "[bold]a[/bold] [/] :smile: $x$ <b> {0} 层"


def test_text_is_shown_as_it_is(capsys):
    text = f"{TRICKY}\n\t{'long ' * 60}end"
    show(text)
    assert capsys.readouterr().out == text + "\n"


def test_control_characters_cannot_steer_the_terminal(capsys):
    show("a\x1b[2Jb\rc")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\rc\n"


def test_a_pipe_gets_a_plain_line_for_each_tenth(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    with progress(200) as bar:
        bar.update(1, val_accuracy=0.5)
        for step in range(2, 201):
            bar.update(step, loss=1 / step)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 10
    assert lines[0] == "step  20/200  val_accuracy 0.5  loss 0.05"
    assert lines[-1] == "step 200/200  val_accuracy 0.5  loss 0.005"


def test_a_resumed_run_reports_only_what_is_left(capsys):
    with progress(100, 85) as bar:
        for step in range(86, 101):
            bar.update(step)
    assert capsys.readouterr().out == "step  90/100\nstep 100/100\n"


def test_a_terminal_gets_a_bar_and_literal_notes(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    with progress(10) as bar:
        bar.note(TRICKY)
        bar.update(10, loss=0.25)
    screen = re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", terminal.getvalue())
    assert TRICKY in screen
    assert re.search(r"━+ 10/10 .* loss 0.25", screen)
