"""The smallest request of each API, and the server that answers it."""

from tests.support.anthropic_server import AnthropicServer
from tests.support.model_server import ModelServer
from tests.support.responses_server import ResponsesServer

KEY = "sk-real/0123456789abcdef"
#: A scripted reply bills 80 and 20 tokens, which is 0.00012 dollars.
PRICES = {"input": 1, "output": 2}
HELLO = [{"role": "user", "content": "Hello."}]
CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/messages"
BODIES = {
    CHAT: {"model": "any", "messages": HELLO},
    RESPONSES: {"model": "any", "input": HELLO},
    MESSAGES: {"model": "any", "messages": HELLO, "max_tokens": 50},
}
SERVERS = {CHAT: ModelServer, RESPONSES: ResponsesServer, MESSAGES: AnthropicServer}
NAMES = {CHAT: "real", RESPONSES: "responses/real", MESSAGES: "anthropic/real"}


async def ask(run, path=CHAT, **fields):
    return await run.http.post(path, json=BODIES[path] | fields)
