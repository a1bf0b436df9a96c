"""Workloads of real text, since random ids say nothing about speculation. Their answers end by themselves."""

from dataclasses import replace
from itertools import cycle
from typing import Literal

from clusterctl.bench.workloads import BenchRequest, Part, synthetic

TextWorkload = Literal["edit", "extract", "open-chat"]
MAX_OUTPUT_TOKENS = 512

_FILES = (
    (
        "Rename the attribute `stock` to `quantities`.",
        "python",
        '''\
import csv
from pathlib import Path


class Inventory:
    """Keep count of the parts on a shelf."""

    def __init__(self, minimum=5):
        self.minimum = minimum
        self.stock = {}

    def receive(self, part, count):
        if count <= 0:
            raise ValueError(f"cannot receive {count} of {part}")
        self.stock[part] = self.stock.get(part, 0) + count

    def issue(self, part, count):
        available = self.stock.get(part, 0)
        if count > available:
            raise LookupError(f"only {available} of {part} are left")
        self.stock[part] = available - count

    def to_reorder(self):
        return sorted(part for part, count in self.stock.items() if count < self.minimum)

    def save(self, path):
        with Path(path).open("w", newline="") as file:
            csv.writer(file).writerows(self.stock.items())''',
    ),
    (
        "Change the database port to 6432.",
        "yaml",
        """\
service:
  name: order-export
  replicas: 3
  listen: 127.0.0.1:9040
database:
  host: orders-primary.internal
  port: 5432
  pool_size: 20
  statement_timeout: 15s
schedule:
  nightly_export: "30 2 * * *"
  retry_failed: "*/10 * * * *"
storage:
  folder: /var/lib/order-export
  compression: zstd
  keep_days: 45
logging:
  level: info
  format: json
  redact:
    - card_number
    - billing_address""",
    ),
    (
        "Change the default number of attempts from 3 to 5.",
        "javascript",
        """\
const RETRYABLE = new Set([408, 429, 502, 503, 504]);

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export async function fetchJson(url, { attempts = 3, delay = 250 } = {}) {
  for (let attempt = 1; ; attempt += 1) {
    const response = await fetch(url, { headers: { Accept: "application/json" } });
    if (response.ok) {
      return response.json();
    }
    if (attempt >= attempts || !RETRYABLE.has(response.status)) {
      throw new Error(`request failed with status ${response.status}`);
    }
    await sleep(delay * 2 ** (attempt - 1));
  }
}""",
    ),
    (
        "Make the column `title` hold 300 characters.",
        "sql",
        """\
CREATE TABLE books (
    id INTEGER PRIMARY KEY,
    title VARCHAR(120) NOT NULL,
    shelf VARCHAR(8),
    published DATE
);

CREATE TABLE loans (
    id INTEGER PRIMARY KEY,
    book_id INTEGER NOT NULL REFERENCES books (id),
    card_number CHAR(10) NOT NULL,
    due DATE NOT NULL,
    returned DATE
);

CREATE VIEW overdue AS
SELECT books.title, loans.card_number, loans.due
FROM loans JOIN books ON books.id = loans.book_id
WHERE loans.returned IS NULL AND loans.due < CURRENT_DATE;""",
    ),
)

_DOCUMENTS = (
    (
        'List the ordered items as JSON, each with "code", "description", "quantity" and "unit_price".',
        "Thank you for order 7731, which left our warehouse on Tuesday. The parcel holds 12 of BR-2210, the stainless "
        "steel shelf bracket, at 3.40 each, and 2 of HG-0458, the soft-close cabinet hinge set, at 18.95 each. We "
        "have also packed 1 of DR-9001, the cordless drill with two batteries, at 129.00. The 6 of WP-3317, the "
        "waterproof wood glue in half-litre bottles, at 7.25 each, will follow from our supplier next week. Payment "
        "is due within thirty days, and unopened goods may be returned until the end of the quarter.",
    ),
    (
        'Give JSON with the keys "service", "started", "ended", "impact", "root_cause" and "actions", in the '
        "report's own words.",
        "Incident report. The checkout service began to return errors at 14:07 UTC on 3 March, and had recovered by "
        "14:52 UTC. About one payment in five failed, and customers had to enter their card details again. The root "
        "cause was an expired certificate on the internal load balancer, which the renewal job had skipped after a "
        "change of host name. The team agreed on three actions: alert on certificates that expire within fourteen "
        "days, make the renewal job fail loudly when it skips a host, and rehearse the failover to the second load "
        "balancer every month.",
    ),
    (
        'List the walks as JSON, each with "name", "distance", "starts_at" and "warning".',
        "Three marked walks cross the reserve. The Heron Marsh Loop covers 4.5 km and starts at the visitor centre; "
        "the boardwalk is slippery after rain. The Old Quarry Ridge Trail covers 11 km and starts at the north car "
        "park; there is no drinking water along the route. The Birch Hollow Path covers 2 km and starts at the "
        "railway halt; dogs must stay on a lead during the nesting season. Maps are free at the gate, and all paths "
        "close one hour after sunset.",
    ),
    (
        "Quote each sentence that sets a deadline, as a JSON list of strings.",
        "The tenant rents the ground-floor workshop for use as a bicycle repair shop. Rent must be paid by the third "
        "working day of each month. The landlord maintains the roof, the outer walls and the heating. Any damage to "
        "the building must be reported in writing within seven days of its discovery. Signs on the front of the "
        "building need the landlord's consent. Either party may end the lease by giving notice at least three months "
        "before the end of a calendar year. The deposit is returned within thirty days after the keys are handed back.",
    ),
)

_QUESTIONS = (
    "Why does the sea look blue while a glass of water looks clear?",
    "I have a job interview tomorrow and I am nervous. What should I do this evening?",
    "Explain to a beginner what a database index is good for.",
    "Write a short note to a neighbour, thanking them for watering my plants.",
    "What is the difference between weather and climate?",
    "My bread comes out dense every time. What might I be doing wrong?",
    "Is it better to learn a language from books or by speaking? Give your view.",
    "How do vaccines train the immune system?",
    "Suggest a way to spend a rainy afternoon with two small children.",
    "Why did cities so often grow up beside rivers?",
    "Describe the first minutes of a thunderstorm, as a novelist would.",
    "What does a central bank do when prices rise too fast?",
)

PROMPTS: dict[TextWorkload, tuple[str, ...]] = {
    "edit": tuple(
        f"```{language}\n{text}\n```\n\n{change} Reply with the whole updated file and nothing else."
        for change, language, text in _FILES
    ),
    "extract": tuple(f"{text}\n\n{task} Reply with the JSON alone." for task, text in _DOCUMENTS),
    "open-chat": _QUESTIONS,
}


def real_text(workload: TextWorkload, count: int, output_tokens: int | None = None) -> list[BenchRequest]:
    """Make `count` requests with Poisson arrivals, which go round the workload's prompts."""
    shapes = synthetic("chat", count, output_tokens=output_tokens or MAX_OUTPUT_TOKENS)
    return [
        replace(shape, parts=(Part(shape.parts[0].name, len(text) // 4),), text=text)
        for shape, text in zip(shapes, cycle(PROMPTS[workload]))
    ]
