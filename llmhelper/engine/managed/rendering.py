"""What the scheduler needs to know of a client's prompt, asked of the server. Each method blocks."""

from dataclasses import replace

from llmhelper.builds.abilities import CHECKPOINT_LEAD
from llmhelper.cache.costs import LEAST_GAIN
from llmhelper.cache.protocol import FindCuts
from llmhelper.cache.request import EVERY_SLOT, Cut, RenderedPrompt, Request
from llmhelper.diagnose.misses import RecentPrompts
from llmhelper.prompts import branch_points
from llmhelper.prompts.image_tokens import ImageSource, ImageTokenizer
from llmhelper.prompts.images import Image
from llmhelper.prompts.prompt import Prompt, Tokenizer, opening_length
from llmhelper.prompts.request import ClientRequest
from llmhelper.prompts.routes import BATCHES, COMPLETIONS
from llmhelper.prompts.sequence import IMAGE_TOKEN, TokenSequence
from llmhelper.prompts.traits import TemplateProbe
from llmhelper.server.api import ServerApi
from llmhelper.units import MIB

# Of base64, through the server's JSON parser and its image decoder, on one slow core.
_DECODED_BYTES_PER_S = 16 * MIB


def request_for(client: ClientRequest, tenant: str, peer: str) -> Request:
    """A client's request as the scheduler is first told of it. `peer` tells one client machine from another."""
    return Request(
        tenant=tenant,
        outline=client.outline,
        can_render=client.is_cacheable,
        can_name_slot=client.can_name_slot,
        width=client.choices or EVERY_SLOT,
        affinity=f"{client.route} {peer}" if client.route == "/infill" or not client.is_parsed else client.lineage,
        generates=not BATCHES.fullmatch(client.route),
    )


def _with_images(prompt: RenderedPrompt, chat: Prompt, images: tuple[Image, ...]) -> RenderedPrompt:
    return replace(
        prompt,
        source=ImageSource(chat.text, images, prompt.tokens),
        first_image=next(at for at, token in enumerate(chat.tokens) if token <= IMAGE_TOKEN),
        resend_s=sum(len(each.data) for each in images) / _DECODED_BYTES_PER_S,
    )


class Renderer:
    def __init__(
        self, api: ServerApi, context: int, needs_checkpoints: bool, images: ImageTokenizer | None = None
    ) -> None:
        """Without `images`, a chat that has any is not cached."""
        self._server, self._context, self._needs_checkpoints, self._images = api, context, needs_checkpoints, images
        self._api: Tokenizer = images or api
        self._template, self._recent = TemplateProbe(api), RecentPrompts(self._api)

    def render(self, request: ClientRequest, tenant: str) -> RenderedPrompt | None:
        """A request's tokens, or None if they cannot be cached."""
        api, chat = self._api, None
        if request.images and not self._images:
            return None
        if request.route in COMPLETIONS:
            given = request.parse()["prompt"]
            rendered = RenderedPrompt(TokenSequence.of(api.tokenize(given) if isinstance(given, str) else given))
        elif request.outline:
            if self._images:
                self._images.measure(request.images)
            chat = Prompt.of(api, request.parse())
            traits, tokens = self._template.traits_for(chat.chat), TokenSequence.of(chat.tokens)
            question = branch_points.last_question(api, chat.chat, chat.text, tokens) if self._needs_checkpoints else 0
            rendered = RenderedPrompt(tokens, traits.tail, question, traits.drops_thinking)
            rendered = _with_images(rendered, chat, request.images) if request.images else rendered
        else:
            text = self._server.render(request.body)
            if self._images and self._images.has_marker(text):
                return None
            tokens = TokenSequence.of(api.tokenize(text))
            rendered = RenderedPrompt(tokens, self._template.traits_for({}).tail)
        if not CHECKPOINT_LEAD < len(rendered.tokens) < self._context:
            return None
        self._recent.remember(tenant, rendered.tokens, chat, request.parsed_bytes)
        return rendered

    def examine(self, action: FindCuts, client: ClientRequest) -> tuple[list[Cut], str]:
        """A new chat's cuts, and the reason for its miss if it is one."""
        request, stored = action.request, action.shared_with_snapshot
        assert request.prompt is not None
        chat = (
            (self._recent.chat_of(request.tokens) or Prompt.of(self._api, client.parse())) if client.outline else None
        )
        shared = max(stored, self._recent.nearest(request.tenant, request.tokens)[0])
        cuts = self.cuts_in(chat, request.prompt, shared, action.cached)
        return cuts, self._recent.reason(request.tenant, request.tokens, chat, stored, action.cached)

    def cuts_in(self, chat: Prompt | None, prompt: RenderedPrompt, shared: int, cached: int) -> list[Cut]:
        """A new chat's cuts, in order of usefulness. It shares `shared` tokens with an earlier prompt."""
        tokens = prompt.tokens
        messages = chat.chat["messages"] if chat else []
        questions = branch_points.first_questions(self._api, chat.chat, chat.text, tokens) if chat else []
        prefix, is_opening = max(questions, default=0), opening_length(messages) == len(messages)
        branches_in_history = not is_opening and shared > prefix + LEAST_GAIN
        known = questions if branches_in_history else [*questions, shared]
        cuts = [
            Cut(at, "prefix", is_opening=at <= min(questions, default=0))
            for at in known
            if at < len(tokens) - CHECKPOINT_LEAD
        ]
        if not (self._needs_checkpoints and chat):  # any snapshot serves all that it shares
            return cuts
        guesses: list[int] = []
        if prefix - cached >= LEAST_GAIN:
            guesses += branch_points.volatile_texts(self._api, chat.chat, chat.text, tokens)
            # Some clients, such as Aider, open every chat with the same made-up turns.
            guesses += [prompt.question_start] * (abs(prompt.question_start - prefix) >= LEAST_GAIN)
        if branches_in_history and prompt.tail:
            # The client has rewritten its history, or forked it. It may next do so from here.
            cuts += [Cut(len(tokens) - prompt.tail, "turn"), Cut(shared, "conversation")]
        grid = branch_points.grid(prefix, len(tokens) if is_opening else 0)
        return [*cuts, *(Cut(at, "guess") for at in guesses), *(Cut(at, "guess", is_on_grid=True) for at in grid)]
