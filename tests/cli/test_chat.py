import contextlib
import fcntl
import io
import json
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from pyruntime.cli import main
from pyruntime.cli.terminal import harmless
from pyruntime.frontend.client import Client

# Shows the test each conversation that is sent, and otherwise is the command.
SPYING_COMMAND = """
import json, sys
from pyruntime.cli import main
from pyruntime.frontend.client import Client

def submit(client, prompts, options, submit=Client.submit):
    with open(sys.argv[1], "w") as file:
        json.dump(prompts[0], file)
    return submit(client, prompts, options)

Client.submit = submit
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def sent(monkeypatch):
    conversations, submit = [], Client.submit

    def spy(client, prompts, options):
        conversations.extend(prompts)
        return submit(client, prompts, options)

    monkeypatch.setattr(Client, "submit", spy)
    return conversations


@pytest.fixture
def chat(folder, capsys, monkeypatch):
    """Pipes these bytes to the command, and gives its status, stdout and stderr."""

    def run(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "ascii"))
        capsys.readouterr()
        return main(arguments(folder, *flags)), *capsys.readouterr()

    return run


def arguments(folder, *flags):
    return list(map(str, ["chat", "--model", folder, "--backend", "cpu", *flags]))


def user(text):
    return {"role": "user", "content": text}


def changed_copy(folder, tmp_path, name, **changes):
    path = shutil.copytree(folder, tmp_path / "model") / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return path.parent


def test_a_piped_conversation(chat, llm, sent):
    system = {"role": "system", "content": "Be brief."}
    first = llm.chat([system, user("猫")], 5)
    second = llm.chat([system, user("猫"), first.message, user("/usr/bin is?")], 5)
    typed = "\ufeff猫\r\n\r\n/help\n/usr/bin is?\n /clear \n猫\n/exit\nunread\n".encode()
    status, out, err = chat(typed, "--system", "Be brief.", "--max-new-tokens", 5)
    assert (status, out) == (0, harmless(f"{first.text}\n{second.text}\n{first.text}\n"))
    assert sent[1:] == [
        [system, user("猫"), first.message, user("/usr/bin is?")],
        [system, user("猫")],
    ]
    assert "/clear starts anew" in err and "cut by --max-new-tokens" in err


def test_unset_sampling_values_are_the_checkpoints(chat, llm, folder, tmp_path):
    asked = {"do_sample": True, "temperature": 3.0, "top_k": 50}
    model = changed_copy(folder, tmp_path, "generation_config.json", **asked)
    flags = ["--model", model, "--top-k", 20, "--random-seed", 1, "--max-new-tokens", 20]
    expected = llm.chat([user("a")], 20, temperature=3, top_k=20, random_seed=1)
    assert chat(b"a", *flags)[1] == harmless(expected.text) + "\n"


def test_an_answer_runs_to_the_end_of_the_context(chat):
    flags = ["--max-sequence-length", 200, "--regex", "x{999}"]
    status, out, err = chat(b"a\nb\n/clear\na\n", *flags)
    first, again = out.splitlines()
    assert status == 1 and first == again and 150 < len(first) < 200
    assert err.count("The context is full, which cut") == 2
    assert re.search(r"The context is full \(.*max_sequence_length is 200\).*/clear", err)


@pytest.mark.parametrize("bad, cause", [(b"x" * 2000, "context is full"), (b"caf\xe9", "UTF-8")])
def test_a_refused_message_loses_nothing(chat, sent, bad, cause):
    status, out, err = chat(b"a\n" + bad + b"\nb\n", "--choices", "yes")
    assert (status, out) == (1, "yes\nyes\n") and cause in err
    assert sent[-1] == [user("a"), {"role": "assistant", "content": "yes"}, user("b")]


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--temperature", -1, "--model", "/never/read"], "temperature: "),
        (["--regex", "("], "regex: "),
        (["--lora", "/no/adapter"], "/no/adapter"),
    ],
)
def test_a_bad_option_is_refused_before_any_input(chat, flags, cause):
    status, out, err = chat(b"", *flags)
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err


@pytest.mark.parametrize("flag", ["--max-beam-width", "--max-queue-size", "--max-adapters"])
def test_a_limit_that_one_conversation_cannot_meet_has_no_flag(chat, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        chat(b"", flag, 2)
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err


def test_a_model_with_no_template_is_refused_before_any_input(chat, folder, tmp_path):
    model = changed_copy(folder, tmp_path, "tokenizer_config.json", chat_template=None)
    status, _, err = chat(b"", "--model", model)
    assert status == 1 and "has no chat template" in err


def test_an_answer_cannot_command_the_terminal(chat, sent):
    answer = "a\x1b]0;title\x07\x9b2J\x08\x7f\r\n\t猫"
    _, out, _ = chat(b"a\nb\n", "--choices", answer)
    assert out == "a\\x1b]0;title\\x07\\x9b2J\\x08\\x7f\n\t猫\n" * 2
    assert sent[-1][1]["content"] == answer


class Terminal:
    def __init__(self, descriptor, process, log):
        self._descriptor, self.process, self._log = descriptor, process, log
        self._unread = b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 60)[0], self._unread
            self._unread += os.read(self._descriptor, 4096)
        before, _, self._unread = self._unread.partition(text.encode())
        return before.decode()

    def wait_until_idle(self):
        """Python's readline notices a signal only while it waits for a key."""
        while "(sleeping)" not in Path(f"/proc/{self.process.pid}/status").read_text():
            time.sleep(0.005)

    def ask(self, keys):
        """Gives the texts of the conversation that was sent."""
        self.type(keys)
        self.read_until("\n")
        self.read_until(">>> ")
        return self.last_sent()

    def last_sent(self):
        return [message["content"] for message in json.loads(self._log.read_text())]


@contextlib.contextmanager
def terminal(folder, tmp_path, *flags):
    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that a typed Ctrl-C becomes a signal

    ours, theirs = pty.openpty()
    log, home = tmp_path / "sent.json", tmp_path / "home"
    home.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", SPYING_COMMAND, log, *arguments(folder, *flags)],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "HOME": str(home)},
        start_new_session=True,
        preexec_fn=take_terminal,
    ) as process:
        os.close(theirs)
        try:
            screen = Terminal(ours, process, log)
            screen.read_until(">>> ")
            yield screen
        finally:
            process.kill()
            os.close(ours)
    assert list(home.iterdir()) == []


def test_editing_history_and_pasting(folder, tmp_path):
    with terminal(folder, tmp_path, "--choices", "yes") as screen:
        assert screen.ask("b猫\x7f\x01é\r") == ["éb"]  # backspace, and Ctrl-A
        assert screen.ask("\x1b[Ac\r") == ["éb", "yes", "ébc"]  # the up arrow
        assert screen.ask("\x1b[200~one\rtwo\x1b[201~\r")[-1] == "one\ntwo"
        screen.type("\x04")
        assert screen.process.wait(timeout=60) == 0


def test_ctrl_c_ends_an_answer_or_clears_the_line(folder, tmp_path):
    with terminal(folder, tmp_path, "--regex", "x{5000}") as screen:
        screen.type("first\r")
        screen.read_until("xxx")
        screen.type("\x03")
        rest = screen.read_until(">>> ")
        assert "context" not in rest and "Traceback" not in rest

        screen.type("never sent")
        screen.read_until("never sent")
        screen.wait_until_idle()
        screen.type("\x03")
        screen.read_until(">>> ")

        screen.type("second\r")
        screen.read_until("xxx")
        screen.type("\x03")
        screen.read_until(">>> ")
        first, answer, second = screen.last_sent()
        assert (first, second) == ("first", "second")
        assert set(answer) == {"x"} and len(answer) >= 3 + rest.count("x")
        screen.type("/exit\r")
        assert screen.process.wait(timeout=60) == 0
