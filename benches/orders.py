"""The table of `workloads/`: how it is filled and checked, and its rows and changes for sources without SQL."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple

from servers import Server

CHANGES_PER_TRANSACTION = 100
CHECKSUM = """
    SELECT count(*), sum({id}), sum(customer_id), sum(length(status) * quantity), sum({price} * ({id} % 7 + 1)),
           sum(weight * 64), count(CASE WHEN {gift} THEN 1 END), sum({day}), sum({minute}), sum(length(email)),
           count(note), sum(length(note)), sum(ascii(token)), min(token)
    FROM {table}"""
COLUMNS_IN_SQL = {
    "id": "id",
    "price": "price",
    "gift": "CAST(gift AS BOOLEAN)",
    "day": "EXTRACT(DAY FROM ship_on)",
    "minute": "EXTRACT(MINUTE FROM created_at)",
}
STATUSES = ("new", "paid", "packed", "shipped", "returned")
FIRST_DAY = 20454
MICROS_PER_DAY = 86_400_000_000


def fill(server: Server, rows: int) -> None:
    server.execute((Path(__file__).parent / f"workloads/{server.kind}.sql").read_text() + f"CALL fill({rows});")
    server.execute("VACUUM ANALYZE orders" if server.kind == "postgres" else "ANALYZE TABLE orders")


def run_changes(server: Server, rows: int, changes: int) -> None:
    server.execute(f"CALL churn({rows}, {changes // CHANGES_PER_TRANSACTION});")


def split(server: Server, rows: int, tables: int) -> str:
    """Has Postgres hold the rows in that many tables instead. Returns SQL for all of them together."""
    fill(server, rows)
    each = rows // tables
    made = "CREATE TABLE {table} (LIKE orders INCLUDING ALL); INSERT INTO {table} SELECT * FROM orders"
    server.execute(in_each(tables, f"{made} WHERE id > {{nth}} * {each} AND id <= ({{nth}} + 1) * {each};"))
    server.execute("DROP TABLE orders; ANALYZE;")
    return f"({in_each(tables, 'SELECT * FROM {table}', ' UNION ALL ')}) AS orders"


def in_each(tables: int, sql: str, between: str = "") -> str:
    return between.join(sql.format(table=f"public.orders_{nth}", nth=nth) for nth in range(tables))


def checksum(table: str, **columns: str) -> str:
    """A query over every column. `columns` has the SQL for those whose name or type differs from the usual one."""
    return CHECKSUM.format(table=table, **COLUMNS_IN_SQL | columns)


def sums(server: Server, table: str = "") -> tuple[str, list[str]]:
    """A query for the lake, and the source's answer to it."""
    table = table or server.table
    return checksum(table), re.split(r"[|\t]", server.execute(checksum(table, gift="gift")))


class Order(NamedTuple):
    id: int
    customer_id: int
    status: str
    quantity: int
    cents: int
    weight: float
    gift: bool
    ship_on: int
    created_at: int
    email: str
    token: str
    note: str | None

    def paid(self) -> "Order":
        return self._replace(status="paid", cents=self.cents + 100)


def order(i: int) -> Order:
    customer = i * 7919 % 1000003
    return Order(
        i,
        customer,
        STATUSES[i % 5],
        i % 40 + 1,
        i * 31 % 999983,
        i * 17 % 65521 / 64,
        i % 9 == 0,
        FIRST_DAY + i % 365,
        FIRST_DAY * MICROS_PER_DAY + i * 1237,
        f"customer{customer}@example.com",
        hashlib.md5(str(i).encode()).hexdigest(),
        f"leave parcel {i % 977} at door {i * 13 % 9973}" if i % 4 else None,
    )


def sums_of(orders: Collection[Order]) -> list[str]:
    """The answer to `checksum` for these rows."""
    terms: list[Callable[[Order], Any]] = [
        lambda _: 1,
        lambda it: it.id,
        lambda it: it.customer_id,
        lambda it: len(it.status) * it.quantity,
        lambda it: Decimal(it.cents * (it.id % 7 + 1)).scaleb(-2),
        lambda it: it.weight * 64,
        lambda it: it.gift,
        lambda it: (date(1970, 1, 1) + timedelta(it.ship_on)).day,
        lambda it: it.created_at // 60_000_000 % 60,
        lambda it: len(it.email),
        lambda it: it.note is not None,
        lambda it: len(it.note or ""),
        lambda it: ord(it.token[0]),
    ]
    return [*(str(sum(map(term, orders))) for term in terms), min(it.token for it in orders)]


def churn(rows: int, changes: int) -> Iterator[tuple[Literal["update", "insert", "delete"], list[int]]]:
    half = rows // 2
    for t in range(changes // CHANGES_PER_TRANSACTION):
        yield "update", [half + 1 + (t * 50 + k) * 104729 % half for k in range(50)]
        yield "insert", [rows + t * 40 + k + 1 for k in range(40)]
        yield "delete", [1 + (t * 10 + k) * 104729 % half for k in range(10)]


def changed_orders(
    rows: int, changes: int, table: dict[int, Order]
) -> Iterator[tuple[int, Order | None, Order | None]]:
    """The id, the old row and the new row of each change of `churn`. `table` gets the last version of each new row."""
    for operation, ids in churn(rows, changes):
        for i in ids:
            old = None if operation == "insert" else table.pop(i, None) or order(i)
            new = order(i) if old is None else old.paid() if operation == "update" else None
            table.update({i: new} if new else {})
            yield i, old, new
