import io

import pytest

from hfrecipes import UserError
from hfrecipes.modeling.conversation import ChatFormat
from tests.shared_runs import REPLIES


def test_the_terminal_keeps_a_history_until_it_is_told_to_start_again(chat_run, cli, monkeypatch):
    prompted, prompt = [], ChatFormat.prompt
    monkeypatch.setattr(ChatFormat, "prompt", lambda self, turns: prompted.append(turns) or prompt(self, turns))
    monkeypatch.setattr("sys.stdin", io.StringIO("Who are you?\n\nAnd then?\n/new\nGood night\n/quit\nUnread\n"))
    result = cli("chat", chat_run.path)
    assert result.out.startswith(REPLIES["Who are you?"] + "\n") and result.out.endswith("\nSleep well.\n")
    assert [[turn["content"] for turn in turns] for turns in prompted] == [
        ["Who are you?"],
        ["Who are you?", REPLIES["Who are you?"], "And then?"],
        ["Good night"],
    ]


def test_a_conversation_that_outgrows_the_window_loses_its_start_and_says_so(chat_run):
    conversation, pieces = chat_run.chat(), []
    conversation.turns += [{"role": "user", "content": "zq " * 300}, {"role": "assistant", "content": "Yes."}]
    reply = conversation.say("Good night", pieces.append)
    assert reply.output == "".join(pieces) == "Sleep well."
    assert len(pieces) > 1 and "no longer sees the start" in reply.note and reply.status == "unsure"
    assert conversation.say("zq " * 300).status == "refused" and len(conversation.turns) == 4


def test_a_model_that_is_no_chat_is_refused(classifier_run):
    with pytest.raises(UserError, match="holds no conversation"):
        classifier_run.chat()
