"""A team's chats, made from the operator's own warm-up bodies. The same seed gives the same chats."""

import itertools
import random
import re
from collections.abc import Iterator, Sequence

from llmhelper.prompts.bodies import Body
from llmhelper.prompts.conversion import Json, text_of
from llmhelper.prompts.cuts import common_length

_WORDS = re.findall(
    r"\w+",
    """read write file folder test build change review commit branch check error output input path line search
    result command project task plan step small clear first before after when only each the a of to in and or with""",
)
# With one body to go by, a person's own part is taken to be this much of the system text.
_OWN_SHARE = 0.15
_PEOPLE, _OPEN_AT_ONCE = 6, 3
_TURNS_IN_A_SESSION, _TAKEN_BACK = 10, 0.1


def prose(seed: object, characters: float) -> str:
    rng, text = random.Random(str(seed)), ""
    while len(text) < characters:
        text += " ".join(rng.choices(_WORDS, k=rng.randint(6, 12))).capitalize() + ". "
    return text.strip()


class Team:
    def __init__(self, bodies: Sequence[Body]) -> None:
        chats = (body.dialect.to_chat(body.dialect.asking(body.request, "")) for body in bodies)
        self.known = [{key: value for key, value in chat.items() if not key.startswith("max_")} for chat in chats]
        self.characters = len(str(self.known[0]))

    def stranger(self, number: int) -> Json:
        """Someone in no warm-up file, who shares what the first two in it share."""
        first, *others = self.known
        opening, *rest = first["messages"]
        if not rest:
            return self.known[0] | {"messages": [{"role": "system", "content": prose(number, 200)}, opening]}
        text = text_of(opening)
        common = (common_length(text, text_of(other["messages"][0])) for other in others)
        shared = max((length for length in common if len(text) // 4 < length < len(text)), default=0)
        shared = shared or int(len(text) * (1 - _OWN_SHARE))
        own = f"{number}: {prose(f'rules {number}', len(text) - shared)}"
        return first | {"messages": [opening | {"content": text[:shared] + own}, *rest]}

    def with_one_tool_more(self) -> Json:
        tools = list(self.known[0].get("tools") or [])
        function = {
            "name": "find_tools",
            "description": prose("tool", 200),
            "parameters": {"type": "object", "properties": {}},
        }
        tools.insert(len(tools) * 3 // 4, {"type": "function", "function": function})
        return self.known[0] | {"tools": tools}

    def unrelated(self, number: int, share: float) -> Json:
        """With about that share of a prefix's tokens."""
        return {"messages": [{"role": "user", "content": f"{number} {prose(number, share * self.characters)}"}]}

    def chats(self, seed: int, turns: int, edits: bool = False) -> Iterator[list[Json]]:
        """Each chat as its requests, without end. With `edits`, it ends by rewriting its second question."""
        people = [*self.known[: _PEOPLE - 3], self.with_one_tool_more()]
        people += map(self.stranger, range(_PEOPLE - len(people)))
        rng = random.Random(seed)
        while True:
            requests = [asking(rng.choice(people), prose(rng.random(), 60))]
            while len(requests) < turns:
                requests.append(self._next_turn(requests[-1], rng))
            yield [*requests, self._next_turn(requests[1], rng)] if edits else requests

    def day(self, seed: int, chats: int, turns: int = 3) -> list[Json]:
        """The requests of a few chats at a time, interleaved."""
        rng, source, requests = random.Random(seed), self.chats(seed, turns), []
        waiting = [next(source) for _ in range(chats)]
        while waiting:
            chat = rng.choice(waiting[:_OPEN_AT_ONCE])
            requests.append(chat.pop(0))
            waiting = [each for each in waiting if each]
        return requests

    def sessions(self, seed: int, growth: float) -> list[Json]:
        """The requests of agents that all work at once, each adding `growth` times a prefix's characters.

        Most turns add little and a few add much, as when a file is read. Now and then one is taken back.
        """
        rng, waiting, requests = random.Random(seed), [], []
        for (first,) in itertools.islice(self.chats(seed, turns=1), _PEOPLE):
            weights, session = [rng.lognormvariate(0, 1.2) for _ in range(_TURNS_IN_A_SESSION - 1)], [first]
            for weight in weights:
                earlier = session[-2] if len(session) > 1 and rng.random() < _TAKEN_BACK else session[-1]
                session.append(self._next_turn(earlier, rng, growth * weight / sum(weights)))
            waiting.append(session)
        while waiting:
            requests.append(rng.choice(waiting).pop(0))
            waiting = [each for each in waiting if each]
        return requests

    def _next_turn(self, chat: Json, rng: random.Random, share: float = 0.075) -> Json:
        """The history never holds the server's own words, as when a template drops the thinking."""
        answer, question = (prose(rng.random(), part * share * self.characters) for part in (0.2, 0.8))
        turn = [{"role": "assistant", "content": answer}, {"role": "user", "content": question}]
        return chat | {"messages": chat["messages"] + turn}


def asking(person: Json, question: str) -> Json:
    return person | {"messages": [*person["messages"][:-1], {"role": "user", "content": question}]}
