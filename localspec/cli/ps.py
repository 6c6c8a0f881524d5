"""`localspec ps`."""

import json
from contextlib import closing
from datetime import datetime, timezone
from typing import Any

import click

from localspec.cli.table import print_table
from localspec.errors import LocalspecError
from localspec.system import files

_TIMEOUT_SECONDS = 10
_MAX_ANSWER_BYTES = 2**22
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60))
_FOREVER_SECONDS = 10 * 365 * 86_400


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The server's address.")
@click.option("--port", type=click.IntRange(1, 65535), default=8080, show_default=True, metavar="P", help="Its port.")
@click.option("--api-key", metavar="K", help="Its key, if it has one.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def ps(host: str, port: int, api_key: str | None, as_json: bool) -> None:
    """List the models that a running `serve` has loaded."""
    status, body = _ask(_ANY_ADDRESS.get(host, host), port, api_key)
    place = f"The server on {host}, port {port},"
    if status == 401:
        raise LocalspecError(f"{place} wants its key. Give it with --api-key or LOCALSPEC_API_KEY.")
    try:
        answer = json.loads(body)
        if status == 403:
            raise LocalspecError(f"{place} refuses. {answer['error']}")
        rows = list(map(_row, answer["models"]))
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise LocalspecError(f"{place} is not localspec. Check --host and --port.") from error
    if as_json:
        click.echo(json.dumps(answer["models"]))
    else:
        print_table(["NAME", "SIZE", "PROCESSOR", "CONTEXT", "DRAFT", "UNTIL"], rows)


def _ask(host: str, port: int, api_key: str | None) -> tuple[int, bytes]:
    """Directly: a proxy or a redirect must not get the key."""
    import http.client

    headers = {"x-api-key": api_key.strip().encode()} if api_key else {}
    try:
        with closing(http.client.HTTPConnection(host, port, _TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/api/ps", headers=headers)
            response = connection.getresponse()
            return response.status, response.read(_MAX_ANSWER_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        why = files.reason(error) if isinstance(error, OSError) else "it does not speak HTTP, or an option is not valid"
        raise LocalspecError(
            f"No server answers on {host}, port {port}: {why}. Start `localspec serve`, or check --host and --port."
        ) from error


def _row(model: dict[str, Any]) -> list[str]:
    on_gpu = round(100 * model["size_vram"] / model["size"])
    processor = {0: "100% CPU", 100: "100% GPU"}.get(on_gpu, f"{100 - on_gpu}%/{on_gpu}% CPU/GPU")
    size = files.size_text(model["size"])
    draft = str(model.get("draft_model") or "")
    return [str(model["name"]), size, processor, f"{model['context_length']:,}", draft, _until(model)]


def _until(model: dict[str, Any]) -> str:
    if count := model.get("open_requests"):
        return f"answering {count} request{'s' * (count > 1)}"
    expiry = datetime.fromisoformat(model["expires_at"].replace("Z", "+00:00"))
    seconds = max((expiry - datetime.now(timezone.utc)).total_seconds(), 0)
    if seconds > _FOREVER_SECONDS:
        return "its memory is needed"
    unit, length = next(((unit, length) for unit, length in _UNITS if seconds >= 2 * length), ("seconds", 1))
    return f"{seconds / length:.0f} {unit} from now"
