"""The rows and changes of `workloads/`, for the sources that have no SQL to make them."""

import hashlib
from collections.abc import Iterator
from typing import Literal, NamedTuple

CHANGES_PER_TRANSACTION = 100
CHECKSUM = (
    "SELECT count(*), sum({id}), sum({price}), sum(length(status) * quantity), count(note), min(token) FROM {table}"
)
STATUSES = ("new", "paid", "packed", "shipped", "returned")
FIRST_DAY = 20454
MICROS_PER_DAY = 86_400_000_000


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


def churn(rows: int, changes: int) -> Iterator[tuple[Literal["update", "insert", "delete"], list[int]]]:
    half = rows // 2
    for t in range(changes // CHANGES_PER_TRANSACTION):
        yield "update", [half + 1 + (t * 50 + k) * 104729 % half for k in range(50)]
        yield "insert", [rows + t * 40 + k + 1 for k in range(40)]
        yield "delete", [1 + (t * 10 + k) * 104729 % half for k in range(10)]
