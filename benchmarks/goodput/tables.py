"""Print a Markdown table row by row, as its figures come."""


def print_row(*fields: object) -> None:
    print("|", " | ".join(map(str, fields)), "|", flush=True)


def print_head(*columns: str) -> None:
    print_row(*columns)
    print_row(*["---"] * len(columns))
