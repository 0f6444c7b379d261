"""What a chat costs in the situations that lose a prefix, and what a day of them costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llmhelper.bench.contenders import Contender
from llmhelper.bench.rig import Rig
from llmhelper.bench.workload import asking, prose
from llmhelper.prompts.conversion import Json
from llmhelper.prompts.cuts import common_length
from llmhelper.units import ceil_mib

SCENARIOS = {
    "start": "first chat after a start",
    "restart": "after a restart",
    "person": "another person",
    "tool": "one tool more",
    "eviction": "after an eviction",
    "day": "a team's day",
}
_CHATS_IN_A_DAY = 12


@dataclass(frozen=True)
class Result:
    scenario: str
    contender: str
    prompt_tokens: int
    read_tokens: int
    """While a client waited."""
    first_token_seconds: float
    """Of a day, the sum."""
    start_seconds: float | None = None
    floor_tokens: int | None = None
    """What a cache that began empty and never forgot would read."""
    read_in_all_tokens: int | None = None
    """With warm-ups."""


def run_scenarios(
    rig: Rig, contender: Contender, wanted: set[str], seed: int, doing: Callable[[str], None]
) -> Iterator[Result]:
    team = rig.team

    def measure(scenario: str, person: Json, start_s: float | None = None) -> Iterator[Result]:
        if scenario in wanted:
            doing(scenario)
        chat, before = asking(person, prose(f"{seed} {scenario}", 40)), rig.tokens_read()
        wait = rig.ask(chat).first_token_s
        if scenario in wanted:
            yield Result(scenario, contender.name, len(rig.tokens_of(chat)), rig.tokens_read() - before, wait, start_s)

    if wanted - {"day"}:
        rig.reset()
        yield from measure("start", team.known[0], contender.start(rig))
    if "restart" in wanted:
        yield from measure("restart", team.known[0], contender.start(rig))
    for scenario, person in (("person", team.stranger(0)), ("tool", team.with_one_tool_more())):
        if scenario in wanted:
            yield from measure(scenario, person)
    if "eviction" in wanted:
        doing("eviction")
        _evict(rig, contender)
        yield from measure("eviction", team.known[0])
    if "day" in wanted:
        doing("day")
        yield _day(rig, contender, seed)


def _evict(rig: Rig, contender: Contender) -> None:
    """A busy hour in small: a cache with room for two prefixes, and other chats through it and every slot."""
    assert rig.plan is not None
    length, slots = len(rig.tokens_of(rig.team.known[0])), rig.plan.slots
    room = min(ceil_mib(2 * rig.plan.footprint.entry_bytes(length, checkpoints=3)), rig.plan.memory.cache_ram_mib)
    contender.start(rig, {"cache_ram": room, "slots": slots})
    rig.ask(asking(rig.team.known[0], "Are you there?"))
    for number in range(slots + 5):
        rig.ask(rig.team.unrelated(number, share=0.5))
    if not contender.is_bare:
        rig.wait_for_quiet()


def _day(rig: Rig, contender: Contender, seed: int) -> Result:
    """From an empty store, with a restart halfway."""
    rig.reset()
    contender.start(rig)
    requests, seen = rig.team.day(seed, _CHATS_IN_A_DAY), list[tuple[int, ...]]()
    floor = read = read_in_all = 0
    waited = 0.0
    for number, chat in enumerate(requests):
        if number == len(requests) // 2:
            read_in_all += rig.tokens_read()
            contender.start(rig)
        tokens, before = rig.tokens_of(chat), rig.tokens_read()
        waited += rig.ask(chat).first_token_s
        read += rig.tokens_read() - before
        floor += len(tokens) - max((common_length(tokens, earlier) for earlier in seen), default=0)
        seen.append(tokens)
    return Result(
        "day", contender.name, sum(map(len, seen)), read, waited, None, floor, read_in_all + rig.tokens_read()
    )
