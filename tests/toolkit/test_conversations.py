"""Which requests the router's front takes for turns of one conversation."""

import json

import pytest

from vllm_dsv4_rocm.toolkit.split import conversations

SYSTEM = "Follow the rules. " * 300


@pytest.fixture
def name():
    known = conversations.Conversations()
    return lambda body: known.name(json.dumps(body).encode())


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(task, turn):
    """With worked examples. Only the latest reply keeps its reasoning."""
    messages = [said("system", SYSTEM), said("user", "1 + 1?"), said("assistant", "2")]
    messages.append(said("user", f"Task {task}"))
    for step in range(turn):
        reasoning = {"reasoning": "Hm."} if step == turn - 1 else {}
        messages += [said("assistant", None, **reasoning), said("tool", "output " * 50 * step)]
    return {"messages": messages}


def anthropic(task, turn):
    """The last message is a list of parts, with a cache mark."""
    *earlier, last = chat(task, turn)["messages"][1:]
    marked = [{"type": "text", "text": last["content"], "cache_control": {"type": "ephemeral"}}]
    return {"system": SYSTEM, "messages": [*earlier, said(last["role"], marked)]}


def responses(task, turn):
    call = [
        {"type": "function_call", "name": "ls"},
        {"type": "function_call_output", "output": "a"},
    ]
    opening = [said("user", SYSTEM), said("user", [{"type": "input_text", "text": f"Task {task}"}])]
    return {"input": [*opening, *call * turn]}


def templated(task, turn):
    earlier = "</think>Done.<User>More<Assistant>" * turn
    return {"prompt": f"{SYSTEM}<User>Task {task}<Assistant>{earlier}<think>"}


def tokens(task, turn):
    return {"prompt": [*range(1000), task, 7, *[9, 5, 7] * turn, 8]}


@pytest.mark.parametrize("form", [chat, anthropic, responses, templated, tokens])
def test_turns_share_a_name_and_conversations_do_not(form, name):
    first, *later = ([name(form(task, turn)) for task in range(1, 13)] for turn in range(4))
    assert len(set(first) - {None}) == 12 and later == [first] * 3


@pytest.mark.parametrize("length", [511, 512, 513, 1024])
def test_a_request_may_end_anywhere_in_a_chunk(length, name):
    assert name({"prompt": "x" * length}) == name({"prompt": "x" * length + "y"}) is not None


def test_a_request_that_warms_the_system_prompt_does_not_gather_all_others(name):
    name({"messages": [said("system", SYSTEM)]})
    assert len({name(chat(task, 0)) for task in range(8)}) == 8


def test_a_retry_and_an_edit_of_the_last_message_stay(name):
    names = {name(chat(1, turn)) for turn in (0, 0, 1, 2, 3, 3)}
    edited = chat(1, 3)
    edited["messages"][-1]["content"] = "something else"
    assert names == {name(edited)}


def test_another_salt_is_another_conversation(name):
    assert name(chat(1, 0) | {"cache_salt": "a"}) != name(chat(1, 0) | {"cache_salt": "b"})


def test_a_session_in_the_body_decides(name):
    one, two = ({"session_id": text} for text in ("é\n", "other"))
    assert name(chat(1, 0) | one) == name(chat(2, 0) | one) != name(chat(1, 0) | two)


def test_the_oldest_are_forgotten(monkeypatch):
    monkeypatch.setattr(conversations, "_REMEMBERED", 4)
    known = conversations.Conversations()
    bodies = [json.dumps(chat(task, 0)).encode() for task in range(5)]
    names = [known.name(body) for body in bodies]
    assert known.name(bodies[-1]) == names[-1] and known.name(bodies[0]) != names[0]


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b"[1]", b'{"messages": 3}', b'{"prompt": [1, "a", 2]}', b'{"input": []}']
)
def test_a_malformed_request_is_left_to_the_server(body):
    assert conversations.Conversations().name(body) is None
