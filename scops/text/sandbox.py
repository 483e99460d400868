"""The program that renders chat templates: a JSON request a line in, a JSON reply a line out.

A template comes with a downloaded model, so it is not trusted. Jinja's immutable sandbox keeps it
from Python's objects, but not from looping or from doubling a string for ever. The operating
system's limits on this process do.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for transformers, and writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, unlike what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    """In the dialect of transformers, for which templates are written."""
    extensions = [GenerationTag, loopcontrols]
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    return environment.from_string(source)


def _reply(request: str, max_growth: int) -> dict[str, str]:
    try:
        source, variables, now = json.loads(request)
        text = _compile(source).render(variables, strftime_now=datetime.fromisoformat(now).strftime)
    except MemoryError:
        return {"error": "it needs more memory than a template may use"}
    except jinja2.TemplateSyntaxError as error:
        return {"error": f"line {error.lineno}: {error.message}"}
    except Exception as error:  # A template can provoke any of them.
        return {"error": str(error)[:1000] or type(error).__name__}
    if len(text) > 2 * len(request) + max_growth:
        return {"error": f"it wrote {len(text):,} characters, far more than the conversation holds"}
    return {"text": text}


def serve(cpu_seconds: int, memory_bytes: int, max_growth: int) -> None:
    # macOS raises it, and so does a tighter limit that is already in force.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for request in sys.stdin:
        # The timer's signal ends the process, even inside C code.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(_reply(request, max_growth)), flush=True)


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
