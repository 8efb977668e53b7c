"""The outermost ASGI layer: bearer token authentication, then dispatch."""

import hmac
from dataclasses import dataclass
from http import HTTPStatus

import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from fieldwise.serving.http.scoring_route import ScoringRoute, send_json
from fieldwise.serving.request_body import get_header

# Health probes and browsers send no token. Without one, no response may name a column.
PUBLIC_PATHS = "/health", "/docs", "/openapi.json"
UNAUTHORIZED_DETAIL = "The token is missing or invalid. Send 'Authorization: Bearer TOKEN'."


def is_authorized(scope: Scope, expected_token: str | None) -> bool:
    if not expected_token:
        return True
    scheme, _, token = get_header(scope, b"authorization").partition(b" ")
    is_bearer = scheme.lower() == b"bearer"
    return is_bearer and hmac.compare_digest(token.strip(), expected_token.encode())


@dataclass(frozen=True, slots=True, eq=False)
class AuthMiddleware:
    """Checks the token. Scoring requests then bypass `app`, which receives all the others."""

    app: ASGIApp
    scoring_routes: dict[str, ScoringRoute]  # By path.
    token: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path")
        if scope["type"] != "http":
            await self.app(scope, receive, send)
        elif path not in PUBLIC_PATHS and not is_authorized(scope, self.token):
            await send_json(
                send,
                HTTPStatus.UNAUTHORIZED.value,
                orjson.dumps({"detail": UNAUTHORIZED_DETAIL}),
                (b"www-authenticate", b"Bearer"),
            )
        elif path not in self.scoring_routes:
            await self.app(scope, receive, send)
        elif scope["method"] == "POST":
            await self.scoring_routes[path](scope, receive, send)
        else:
            await send_json(
                send,
                HTTPStatus.METHOD_NOT_ALLOWED.value,
                orjson.dumps({"detail": f"Use POST for {path}."}),
                (b"allow", b"POST"),
            )
