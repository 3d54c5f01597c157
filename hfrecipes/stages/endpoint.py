"""A server with OpenAI's API. Texts go to its URL alone, and with no key but that host's own."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from hfrecipes.data.conversations import split_reasoning
from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import RunFailed, UserError
from hfrecipes.invocation import install_command
from hfrecipes.tasks.answers import Messages

AT_ONCE = 4
TIMEOUT_SECONDS = 300
_LISTING_SECONDS = 20
RETRIES = 5
"""The client waits longer before each, or as long as a 429 asks."""
MAX_TOKENS = 2048
"""A reasoning model's thoughts count too."""
CUT_OFF, REFUSED = "it was cut off", "the teacher refused"
_HEADERS = ("host", "accept", "accept-encoding", "content-length", "content-type", "user-agent")


class Question(NamedTuple):
    key: str
    """What its reply is stored under."""
    row: Row
    """The input columns, for a model that was trained on the task."""
    messages: Messages
    """For one that is prompted."""


class Reply(NamedTuple):
    text: str
    fault: str = ""


class Endpoint:
    is_prompted = True

    def __init__(self, url: str, model: str | None) -> None:
        if not find_spec("openai"):
            raise UserError(f"A teacher at a URL needs the OpenAI client: {install_command('openai')}")
        import openai

        parts = urlsplit(url)
        self.url = url.rstrip("/") if parts.path.strip("/") else url.rstrip("/") + "/v1"
        self.variable = "HFRECIPES_KEY_" + re.sub(r"\W", "_", (parts.hostname or "").replace("-", "__")).upper()
        if (parts.scheme, parts.netloc) == ("https", "api.openai.com"):
            self.variable = "OPENAI_API_KEY"
        self._key = os.environ.get(self.variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{self.variable} holds a character that no key has. Set it again.")
        hooks = {"request": [self._sign]}
        http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=False, event_hooks=hooks)
        self._client = openai.OpenAI(
            base_url=self.url, api_key="unused", timeout=TIMEOUT_SECONDS, max_retries=RETRIES, http_client=http
        )
        self._options: dict[str, Any] = {"temperature": 0, "max_completion_tokens": MAX_TOKENS}
        self.model = model or self._only_model()

    @property
    def identity(self) -> object:
        return self.url, self.model

    def _sign(self, request: Any) -> None:
        """The client adds headers from `OPENAI_*` variables, which are meant for OpenAI."""
        if self.variable != "OPENAI_API_KEY":
            for name in set(request.headers) - set(_HEADERS):
                del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _listed_models(self) -> dict[str, object]:
        """Each name, and when its model was created."""
        import openai

        try:
            listed = self._client.with_options(max_retries=0, timeout=_LISTING_SECONDS).models.list().data
            return {str(model.id): model.created for model in listed}
        except (openai.OpenAIError, ValueError, AttributeError, TypeError) as error:
            raise UserError(f"{self._explained(error)} Check the URL, or name the model with teacher.model.") from None

    def _only_model(self) -> str:
        if len(names := list(self._listed_models())) != 1:
            raise UserError(f"{self.url} has the models: {listing(names, 20)}. Choose one with teacher.model=NAME.")
        return names[0]

    def created(self) -> str:
        """Empty if the server does not say."""
        try:
            return str(self._listed_models().get(self.model) or "")
        except UserError:
            return ""

    def ask(self, questions: Sequence[Question], keep: Callable[[Question, Reply], None]) -> None:
        """After a failure or Ctrl-C nothing more is sent, and the replies that are on their way are still kept."""
        failures: list[Exception] = []

        def ask_one(question: Question) -> None:
            try:
                if not failures:
                    keep(question, self._reply(question.messages))
            except Exception as error:
                failures.append(error)

        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(ask_one, questions))
        if failures:
            raise failures[0]

    def _reply(self, messages: Any) -> Reply:
        import openai

        options = self._options
        try:
            choice = self._client.chat.completions.create(model=self.model, messages=messages, **options).choices[0]
            text = self._without_key(split_reasoning(choice.message.content or "")[1].strip())
        except (openai.OpenAIError, ValueError, LookupError, AttributeError, TypeError) as error:
            if getattr(error, "status_code", None) not in (400, 413, 422):
                raise RunFailed(f"{self._explained(error)} Its answers so far are kept, so run this again.") from None
            if getattr(error, "param", None) == "temperature" and "temperature" in options:  # A reasoning model.
                self._options = {"max_completion_tokens": MAX_TOKENS}
                return self._reply(messages)
            return Reply(self._explained(error), REFUSED)
        if choice.message.refusal or choice.finish_reason == "content_filter":
            return Reply(text, "the teacher declined")
        return Reply(text, CUT_OFF if choice.finish_reason == "length" else "")

    def _explained(self, error: Exception) -> str:
        status = getattr(error, "status_code", 0)
        if status in (401, 403):
            return f"{self.url} refuses the key ({status}). Put the one for this host in {self.variable}."
        if 300 <= status < 400:
            return f"{self.url} redirects ({status}), and texts go only to the URL that you name. Give the final one."
        return f"{self.url} gave no answer: {self._without_key(str(error))[:300].rstrip('.')}."

    def _without_key(self, text: str) -> str:
        """A server may repeat it. A short one is a placeholder, and may well be a word of an answer."""
        return text.replace(self._key, "…") if len(self._key) >= 8 else text
