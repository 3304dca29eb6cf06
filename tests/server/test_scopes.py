"""A right guess at another client's text looks like a wrong one."""

import json
from contextlib import closing

import pytest

from benchmarks.server.process import wait_until
from tests.server.conftest import KEYS

OPENING = "Keep this to yourself, please: my PIN is "
PIN, WRONG = "291417", "580363"
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 100)
COUNTS = ("cached_tokens_total", "kv_cache_kept_blocks")


class Client:
    def __init__(self, server, key=None, **fields):
        self.server, self.fields = server, fields
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}

    def ask(self, text, is_chat=False, **fields):
        prompt = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
        path = "/v1/chat/completions" if is_chat else "/v1/completions"
        response = self.server.fetch(path, prompt | {"max_tokens": 1} | self.fields | fields, self.headers)
        assert response.status == 200, response.data
        return json.loads(response.data)

    def sees(self, text, is_chat=False, **fields):
        """The counts in its reply, and what the request adds to the metrics."""
        before = self.server.settled()
        timings = self.ask(text, is_chat, **fields)["timings"]
        after = self.server.settled()
        counts = {name: timings[name] for name in ("cache_n", "prompt_n")}
        return counts | {name: after[name] - before[name] for name in COUNTS}


@pytest.fixture(params=["keyless", "two salts", "a salt and none", "two keys", "two keys and one salt"])
def strangers(request, server, tenants):
    """Two clients, and an opening that no other test has sent."""
    pair = {
        "keyless": (Client(server), Client(server)),
        "two salts": (Client(server, cache_salt="a"), Client(server, cache_salt="b")),
        "a salt and none": (Client(tenants, KEYS[0], cache_salt="a"), Client(tenants, KEYS[0])),
        "two keys": [Client(tenants, key) for key in KEYS],
        "two keys and one salt": [Client(tenants, key, cache_salt="a") for key in KEYS],
    }[request.param]
    return *pair, f"{request.node.name} {OPENING}".rjust(16 * 10 - 3)  # a block ends within the PIN


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_prompt_cannot_be_read_from_the_cache(strangers, is_chat):
    victim, guesser, opening = strangers
    victim.ask(f"{opening}{PIN}. Thanks.", is_chat)
    guesser.ask(f"{opening}x", is_chat)
    right, wrong = (guesser.sees(f"{opening}{guess}?", is_chat) for guess in (PIN, WRONG))
    assert right == wrong


def test_a_system_prompt_is_reused_without_a_scope(server):
    def reused(question):
        messages = [{"role": "system", "content": OPENING}, {"role": "user", "content": question}]
        return Client(server).ask("", is_chat=True, messages=messages)["timings"]["cache_n"]

    assert [reused("one"), reused("other")] == [0, len(f"system\n{OPENING}") + 2]


def recalled(writer, reader, seed, **fields):
    """Draft tokens that are accepted when `reader` gets an answer that `writer` has had."""
    same = {"seed": seed, "max_tokens": 40, "temperature": 5, "logit_bias": LETTERS}
    writer.ask("?", **same, **fields)
    return reader.ask("?", **same)["timings"].get("draft_n_accepted", 0)


def test_an_answer_cannot_be_read_from_the_drafters_memory(strangers):
    victim, guesser, opening = strangers
    assert recalled(victim, guesser, sum(opening.encode())) < 15


def test_a_scope_keeps_its_own_text_unless_told_not_to(server, tenants):
    for client in (Client(server, cache_salt="own"), Client(tenants, KEYS[1])):
        assert recalled(client, client, 1) > 25
        assert recalled(client, client, 2, cache_prompt=False) < 15
        client.ask(f"kept {OPENING}{PIN}")
        assert client.sees(f"kept {OPENING}2?")["cache_n"] == len(f"kept {OPENING}2")
        client.ask(f"#{OPENING}{PIN}", cache_prompt=False)
        assert client.sees(f"#{OPENING}{PIN}")["cache_n"] == 0


def test_the_metrics_do_not_show_that_a_stored_guess_was_used(server):
    anyone = Client(server)
    anyone.ask(f"planted {OPENING}2")
    seen = anyone.sees(f"planted {OPENING}{PIN}")
    assert seen["cached_tokens_total"] == 0 < seen["cache_n"]


def test_slots_show_only_a_scopes_own_requests(tenants):
    def busy_slot(key):
        slots = json.loads(tenants.fetch("/slots", headers={"X-Api-Key": key}).data)
        return next((slot for slot in slots if slot["is_processing"]), None)

    tenants.settled()
    body = {"prompt": "a", "ignore_eos": True, "seed": 291417, "n": 64}
    with closing(tenants.send("/completion", body)):
        own, other = (wait_until(lambda key=key: busy_slot(key)) for key in KEYS)
    assert own["params"]["seed"] != -1 != own["next_token"][0]["n_remain"]
    assert other["params"]["seed"] == -1 == other["next_token"][0]["n_remain"]
    assert not any(key in tenants.log for key in KEYS)
