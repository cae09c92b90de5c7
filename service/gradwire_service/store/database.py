"""What the store asks of a SQL database, and how its tables are brought up to date."""

import abc
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager

import sqlalchemy
from sqlalchemy import Connection

from gradwire_service.problems import StorageUnusable
from gradwire_service.store import schema

AWAY = 0  # The generation, while the database cannot be reached.
NEWS = "news"  # A writer may leave a list in `connection.info`, for a cluster's `on_news`.
_STAMP = sqlalchemy.Table(
    "alembic_version",
    sqlalchemy.MetaData(),
    sqlalchemy.Column("version_num", sqlalchemy.String(32), primary_key=True),
)


class Database(abc.ABC):
    is_remote = False  # If so, it may be away, and the event loop must not wait for it.

    def __init__(self) -> None:
        self._hints, self._hinted = 0, threading.Condition()
        self.on_news: Callable[..., None] = lambda *_: None

    @abc.abstractmethod
    def reading(self) -> AbstractContextManager[Connection]:
        """All the reads see one moment."""

    @abc.abstractmethod
    def glancing(self) -> AbstractContextManager[Connection]:
        """Each read sees its own moment, which saves beginning and ending a transaction."""

    @abc.abstractmethod
    def writing(self, quietly: bool = False) -> AbstractContextManager[Connection]:
        """Writers go one at a time, so what one has read stays true until it commits.

        A quiet one changes nothing that workers remember, so it need not change the generation.
        """

    @abc.abstractmethod
    def generation(self) -> int:
        """A number that a commit changes. A remote one's is as of the last `caught_up`."""

    def caught_up(self) -> Awaitable[None] | None:
        """What a request must await before it trusts the generation, if anything."""
        return None

    @abc.abstractmethod
    def watch(self) -> None:
        """Keep the generation true, and hint at each change. Call it once, on the event loop."""

    def hint(self) -> None:
        with self._hinted:
            self._hints += 1
            self._hinted.notify_all()

    def next_hint(self, seen: int | None) -> int:
        """Wait until something may have changed since this gave `seen`."""
        with self._hinted:
            self._hinted.wait_for(lambda: self._hints != seen)
            return self._hints

    @abc.abstractmethod
    def try_lock(self, key: str) -> AbstractContextManager[bool]:
        """Tell whether this block holds the lock. A process that dies lets go of it."""

    def still_holds(self, connection: Connection, key: str) -> bool:
        """Tell whether the lock that this thread took is its own until the transaction ends."""
        return True

    def is_due(self, chore: str, seconds: float) -> bool:
        """Where many machines would do a chore, say yes to one of them in that time."""
        return True

    def is_being_copied(self, connection: Connection) -> bool:
        """Tell whether a copy under way may need files that the catalogue no longer names."""
        return False


def is_current(connection: Connection) -> bool:
    if not sqlalchemy.inspect(connection).has_table(_STAMP.name):
        return False
    found = connection.scalar(sqlalchemy.select(_STAMP)) or ""
    if not (found.isdecimal() and len(found) == len(schema.REVISION)):
        raise StorageUnusable("the database belongs to another program", "use an empty one")
    if found > schema.REVISION:
        raise StorageUnusable("the data was stored by a later release", "run that release")
    return found == schema.REVISION


def upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command, config  # It is slow to import, and seldom needed.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", "gradwire_service.store:migrations")
    command.upgrade(settings, revision)


def migrate(connection: Connection) -> None:
    """The caller keeps others out. New tables are made directly, as the migrations leave them."""
    if is_current(connection):
        return
    tables = set(sqlalchemy.inspect(connection).get_table_names())
    if _STAMP.name in tables:
        upgrade(connection)
        return
    if taken := tables & schema.metadata.tables.keys():
        raise StorageUnusable(
            f"the database has another program's table {min(taken)!r}", "use an empty one"
        )
    schema.metadata.create_all(connection, checkfirst=False)
    _STAMP.create(connection)
    connection.execute(_STAMP.insert().values(version_num=schema.REVISION))
