"""Pass a browser's requests to Ray's dashboard, and add the token on the way.

Ray's own login keeps the token in a cookie, which a browser sends to every port of that host, and so to the servers
of other users. Here the browser has only a secret in the path, which can read and ends with this process.
"""

import asyncio
import secrets
import socket
from collections.abc import Callable

import aiohttp
from aiohttp import web
from yarl import URL

from clusterctl.errors import UsageError

CHECK_EVERY_S = 1.0
CONNECT_TIMEOUT_S = 10.0
# By these Ray knows a browser, from which it hides the secrets of runtime environments.
REQUEST_HEADERS = ("User-Agent", "Sec-Fetch-Mode", "Sec-Fetch-Site", "Sec-Fetch-Dest", "Accept")
RESPONSE_HEADERS = ("Content-Type", "Content-Disposition", "Cache-Control")
# No page that the dashboard links to or embeds may learn the secret, and no log may be taken for a page.
OWN_HEADERS = {"Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}


class DashboardProxy:
    """A server of Ray's dashboard under the path /`secret`/, for GET and HEAD requests only."""

    _session: aiohttp.ClientSession

    def __init__(self, dashboard_url: str, token: str) -> None:
        self.secret = secrets.token_urlsafe(24)
        self._dashboard_url = dashboard_url
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}

    def check_token(self) -> None:
        """Raise UsageError unless the dashboard answers, and takes the token."""
        try:
            status = asyncio.run(self._ask_for_version())
        except (aiohttp.ClientError, ValueError) as error:
            raise UsageError(f"cannot call Ray's dashboard at {self._dashboard_url}: {type(error).__name__}") from None
        if status in (401, 403):
            raise UsageError(
                f"Ray's dashboard at {self._dashboard_url} refuses the token; set $RAY_AUTH_TOKEN_PATH or "
                "$RAY_AUTH_TOKEN as for `up`"
            )

    def serve(self, listener: socket.socket, cluster_runs: Callable[[], bool]) -> None:
        """Serve for as long as the cluster runs. After that, anyone could take the dashboard's port."""
        asyncio.run(self._serve(listener, cluster_runs))

    def _new_session(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S)
        return aiohttp.ClientSession(headers=self._credentials, timeout=timeout)

    async def _ask_for_version(self) -> int:
        url = f"{self._dashboard_url}/api/version"
        async with self._new_session() as session, session.get(url, allow_redirects=False) as answer:
            return answer.status

    async def _serve(self, listener: socket.socket, cluster_runs: Callable[[], bool]) -> None:
        app = web.Application()
        app.router.add_get("/{secret}/{path:.*}", self._forward)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=CHECK_EVERY_S)
        async with self._new_session() as self._session:
            await runner.setup()
            try:
                await web.SockSite(runner, listener).start()
                while cluster_runs():
                    await asyncio.sleep(CHECK_EVERY_S)
            finally:
                await runner.cleanup()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        _, secret, rest = request.rel_url.raw_path_qs.split("/", 2)
        if not (secret.isascii() and secrets.compare_digest(secret, self.secret)):
            raise web.HTTPNotFound
        url = URL(f"{self._dashboard_url}/{rest}", encoded=True)
        headers = {name: request.headers[name] for name in REQUEST_HEADERS if name in request.headers}
        try:
            answer = await self._session.request(request.method, url, headers=headers, allow_redirects=False)
        except aiohttp.ClientError:
            raise web.HTTPBadGateway(text=f"Ray's dashboard at {self._dashboard_url} does not answer.") from None
        async with answer:
            headers = {name: answer.headers[name] for name in RESPONSE_HEADERS if name in answer.headers}
            response = web.StreamResponse(status=answer.status, headers=headers | OWN_HEADERS)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response
