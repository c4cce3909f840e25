"""`serve`: an OpenAI-compatible HTTP server on loopback, in which each agent is a model.

The event loop only parses and formats. One executor thread owns the session and answers requests
in order, so requests share the fitted methods and prefix caches but never a decode.
"""

import asyncio
import json
import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Thread
from typing import Any, Self

import numpy as np
import uvicorn
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from lifemem_local.agents.ask import ask_agent
from lifemem_local.agents.chat_requests import ChatRequest, ParsedRequest, parse_request
from lifemem_local.agents.questions import build_question
from lifemem_local.agents.session import AgentSession, SessionCache
from lifemem_local.core.codes import normalize_cell
from lifemem_local.core.errors import RunError, UserError, translate_storage_errors
from lifemem_local.core.hashing import compute_cache_key
from lifemem_local.core.progress import Progress
from lifemem_local.methods.base import TextRequest

HOST = "127.0.0.1"
ALLOWED_HOST_NAMES = (HOST, "localhost")  # Any other name may come from DNS rebinding.
MAX_BODY_BYTES = 256 * 1024
SHUTDOWN_TIMEOUT_SECONDS = 5
MIN_LOG_PROBABILITY = -9999.0  # OpenAI's value for a probability of zero.
ERROR_CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "invalid_host",
    404: "not_found",
    405: "method_not_allowed",
    413: "request_too_large",
}

type Json = dict[str, Any]


class UnknownAgentError(UserError):
    def __init__(self, name: str) -> None:
        super().__init__(f'There is no agent "{name[:100]}". GET /v1/models lists them.')


@dataclass(frozen=True)
class Completion:
    content: str
    finish_reason: str
    logprobs: Json | None
    usage: Json
    details: Json  # The response's `lifemem` field.


class AgentServer:
    """Serves from a background thread until `close`. See `Study.serve`."""

    def __init__(
        self,
        sessions: SessionCache,
        port: int,
        api_key: str | None,
        wave: str | None,
        method: str | None,
        progress: Progress,
    ) -> None:
        self.api_key = api_key or f"lifemem-{secrets.token_urlsafe(24)}"
        if not (self.api_key.isascii() and self.api_key.isprintable()) or " " in self.api_key:
            raise UserError("The API key must be printable ASCII, with no spaces.")
        self._sessions, self._wave, self._method, self._progress = sessions, wave, method, progress
        routes = [
            Route("/v1/models", self._list_models),
            Route("/v1/models/{name:path}", self._get_model),
            Route("/v1/chat/completions", self._create_completion, methods=["POST"]),
        ]
        self._router = Router(routes)
        self._executor = ThreadPoolExecutor(1, "lifemem-agents")
        listener = _listen(port)
        try:
            self._executor.submit(self._call_with_session, self._warm_up).result()
        except BaseException:
            listener.close()
            self._release_session()
            raise
        self.url = f"http://{HOST}:{listener.getsockname()[1]}/v1"
        config = uvicorn.Config(
            self._handle_request,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",  # Tracebacks and access logs could quote a question or an id.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until the server is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop listening, and release the models."""
        if not self._server.should_exit:
            self._server.should_exit = True
            self._thread.join()
            self._release_session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _release_session(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._sessions.close()

    def _warm_up(self, session: AgentSession) -> None:
        """Validate the defaults and load the models, so that no client times out meanwhile."""
        method = session.select_method(self._method)
        if not method.uses_language_model:
            raise UserError(f"{method.name} is a baseline, which cannot answer a new question.")
        respondents = session.list_agents()
        if session.has_survey:  # An evaluated respondent's adapter is trained already.
            masked_panel = session.get_survey_panel(self._wave)
            respondents = [
                masked_panel.panel.respondent_ids[i] for i in masked_panel.evaluated_indices
            ]
        if respondents:
            question = build_question("Do you like rain?", ["Yes", "No"], ordered=False)
            ask_agent(
                session, respondents[0], question, self._wave, self._method, (), explain=False
            )

    def _call_with_session[T](self, function: Callable[[AgentSession], T]) -> T:
        """Acquired for each request, so that `forget` in another process takes effect at once."""
        with translate_storage_errors(), self._sessions.acquire() as session:
            return function(session)

    def _submit[T](self, function: Callable[[AgentSession], T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._executor.submit(self._call_with_session, function))

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check the Host header and the key before routing, and format every error."""
        try:
            headers = Request(scope).headers
            if headers.get("host", "").lower().partition(":")[0] not in ALLOWED_HOST_NAMES:
                raise HTTPException(403, f"The Host header must be {HOST} or localhost.")
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_valid = secrets.compare_digest(key.encode(), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_valid:
                raise HTTPException(401, 'Send the API key as "Authorization: Bearer KEY".')
            # With "app" in the scope, the router raises its 404 and 405 in place of sending them.
            await self._router({**scope, "app": self}, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            status, body = self._format_error(error)
            await JSONResponse(body, status)(scope, receive, send)

    def _format_error(self, error: Exception) -> tuple[int, Json]:
        """A client's mistake gets a status that the `openai` client does not retry."""
        parameter = code = None
        match error:
            case HTTPException():
                status, message = error.status_code, error.detail
            case ValidationError():
                detail = error.errors(include_input=False)[0]
                parameter = ".".join(map(str, detail["loc"])) or None
                status, message = 400, f"{parameter or 'The body'}: {detail['msg']}."
            case UnknownAgentError():
                status, message, parameter, code = 404, str(error), "model", "model_not_found"
            case UserError():
                status, message = 400, str(error)
            case _:
                message = str(error) if isinstance(error, RunError) else type(error).__name__
                status = 500
                self._progress.note(f"A request failed: {message}")
        error_type = "server_error" if status == 500 else "invalid_request_error"
        code = code or ERROR_CODES.get(status)
        return status, {
            "error": {"message": message, "type": error_type, "param": parameter, "code": code}
        }

    async def _list_models(self, request: Request) -> Response:
        names = await self._submit(AgentSession.list_agents)
        return JSONResponse({"object": "list", "data": list(map(_describe_model, names))})

    async def _get_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        if name not in await self._submit(AgentSession.list_agents):
            raise UnknownAgentError(name)
        return JSONResponse(_describe_model(name))

    async def _create_completion(self, http_request: Request) -> Response:
        request = ChatRequest.model_validate_json(await _read_body(http_request))
        parsed = parse_request(request)
        header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": request.model,
        }
        if request.stream:
            return await self._stream_completion(http_request, request, parsed, header)
        future = self._submit(lambda session: self._answer(session, request, parsed))
        completion = await _wait_while_connected(http_request, future)
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": completion.content},
            "logprobs": completion.logprobs,
            "finish_reason": completion.finish_reason,
        }
        body = {"choices": [choice], "usage": completion.usage, "lifemem": completion.details}
        return JSONResponse(header | {"object": "chat.completion"} | body)

    async def _stream_completion(
        self, http_request: Request, request: ChatRequest, parsed: ParsedRequest, header: Json
    ) -> Response:
        loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

        def send_piece(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        future = self._submit(lambda session: self._answer(session, request, parsed, send_piece))
        future.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            first_piece = await _wait_while_connected(http_request, loop.create_task(pieces.get()))
        except ClientDisconnect:
            future.cancel()
            raise
        if first_piece is None:
            future.result()  # An error before the first piece gets its own HTTP status.

        def format_chunk(delta: Json | None, choice: Json | None = None, **extra: Any) -> str:
            defaults = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}
            choices = [] if delta is None else [defaults | (choice or {})]
            chunk = header | {"object": "chat.completion.chunk", "choices": choices} | extra
            return f"data: {json.dumps(chunk)}\n\n"

        async def generate_events() -> AsyncIterator[str]:
            yield format_chunk({"role": "assistant", "content": ""})
            piece, sent_length = first_piece, 0
            while piece is not None:
                yield format_chunk({"content": piece})
                sent_length += len(piece)
                piece = await pieces.get()
            try:
                completion = future.result()
            except Exception as error:
                yield f"data: {json.dumps(self._format_error(error)[1])}\n\n"
                return
            if remainder := completion.content[sent_length:]:
                yield format_chunk({"content": remainder}, {"logprobs": completion.logprobs})
            reason = {"finish_reason": completion.finish_reason}
            yield format_chunk({}, reason, lifemem=completion.details)
            if request.stream_options and request.stream_options.include_usage:
                yield format_chunk(None, usage=completion.usage)
            yield "data: [DONE]\n\n"

        return StreamingResponse(generate_events(), media_type="text/event-stream")

    def _answer(
        self,
        session: AgentSession,
        request: ChatRequest,
        parsed: ParsedRequest,
        on_text: Callable[[str], None] | None = None,
    ) -> Completion:
        respondent, question = normalize_cell(request.model), parsed.question
        if respondent not in session.list_agents():
            raise UnknownAgentError(respondent)
        # Hashed with the respondent, or one `seed` would give everyone the same random draw.
        key = compute_cache_key(request.seed, respondent, question.text)
        seed = secrets.randbits(32) if request.seed is None else int(key[:8], 16)
        max_tokens = request.max_completion_tokens or request.max_tokens
        on_text = on_text if parsed.content_format == "text" else None
        text_request = TextRequest(
            parsed.history, max_tokens, request.temperature or 0, seed, on_text
        )
        wave = self._wave if request.wave is None else normalize_cell(request.wave)
        reply = ask_agent(
            session,
            respondent,
            question,
            wave,
            self._method,
            request.events,
            text_request,
            explain=False,
        )
        probabilities = list(reply.probabilities.values())
        answer, logprobs = reply.text, None
        if question.options:
            index = int(np.argmax(probabilities))
            if request.temperature != 0:  # Other temperatures would distort a survey's shares.
                index = np.random.default_rng(seed).choice(len(probabilities), p=probabilities)
            answer = parsed.values[index]
            if request.logprobs:
                logprobs = _format_logprobs(parsed.values, probabilities, index, request)
        content = parsed.format_content(answer, probabilities)
        count_tokens = session.runtime.chat.count_tokens
        prompt_tokens = count_tokens(question.text)
        reply_tokens = count_tokens(f" {content}")
        is_truncated = not question.options and reply_tokens >= (max_tokens or math.inf)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
        }
        details = {
            "simulated": True,
            "method": reply.method,
            "wave": reply.wave,
            "probabilities": reply.probabilities,
        }
        return Completion(content, "length" if is_truncated else "stop", logprobs, usage, details)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port), backlog=1024)
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on port {port} ({error}). Choose another --port."
        raise UserError(message) from error


async def _read_body(request: Request) -> bytes:
    error = HTTPException(413, f"The request body exceeds {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise error
    body = bytearray()
    async for chunk in request.stream():  # A chunked body declares no length.
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise error
    return bytes(body)


async def _wait_while_connected[T](request: Request, future: asyncio.Future[T]) -> T:
    """Cancel `future` if the client disconnects, or its retries would queue behind it."""
    # The body has been read, so the next message is the disconnect.
    disconnect: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    await asyncio.wait([future, disconnect], return_when=asyncio.FIRST_COMPLETED)
    disconnect.cancel()
    if future.cancel():
        raise ClientDisconnect
    return future.result()


def _describe_model(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "lifemem"}


def _format_logprobs(
    values: Iterable[Any], probabilities: list[float], index: int, request: ChatRequest
) -> Json:
    """Report each option as one token."""
    entries = [
        {
            "token": str(value),
            "logprob": math.log(probability) if probability else MIN_LOG_PROBABILITY,
            "bytes": list(str(value).encode()),
        }
        for value, probability in zip(values, probabilities, strict=True)
    ]
    ranking = np.argsort(np.negative(probabilities), kind="stable")[: request.top_logprobs]
    return {"content": [entries[index] | {"top_logprobs": [entries[rank] for rank in ranking]}]}
