"""Models, their versions and their aliases, in the catalogue. The caller owns the transaction."""

import time
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Connection,
    Executable,
    Row,
    bindparam,
    delete,
    exists,
    insert,
    select,
    update,
)

from gradwire.errors import brief
from gradwire.models import Definition
from gradwire_service.problems import Conflict, NotFound
from gradwire_service.store.database import NEWS
from gradwire_service.store.schema import aliases, definitions, jobs, models, replies, versions

DEFAULT = "default"
Reference = int | str  # A version's number, or an alias.


class Version(NamedTuple):
    model_id: str
    name: str
    number: int
    digest: str
    blob: str
    optimizer: dict[str, Any] | None
    default_moves: int

    def as_of(self, default_moves: int | None) -> "Version":
        return self if default_moves is None else self._replace(default_moves=default_moves)


_ANY_VERSION = select(
    *(versions.c[n] if n in versions.c else models.c[n] for n in Version._fields)
).select_from(versions.join(models))
_IS_ALIASED = aliases.c.model_id == models.c.id, aliases.c.number == versions.c.number
_VERSION = _ANY_VERSION.where(models.c.name == bindparam("name"))
_BY_NUMBER = _VERSION.where(versions.c.number == bindparam("reference"))
_BY_ALIAS = _VERSION.where(*_IS_ALIASED, aliases.c.name == bindparam("reference"))
_ALL_ALIASED = _ANY_VERSION.add_columns(aliases.c.name).where(
    *_IS_ALIASED, models.c.name.in_(bindparam("names"))
)
_ALL_WITH_FILES = _ANY_VERSION.where(versions.c.blob.in_(bindparam("blobs")))
# An online step runs these, and building a statement takes longer than running it.
_MODEL = select(models).where(models.c.name == bindparam("name"))
_UPDATE_MODEL = update(models).where(models.c.id == bindparam("owner"))
_ADD_VERSION = insert(versions)
_MOVE_ALIAS = update(aliases).where(
    aliases.c.model_id == bindparam("owner"), aliases.c.name == bindparam("alias")
)
_REMOVE_ALL = (
    delete(versions)
    .where(versions.c.model_id == bindparam("owner"))
    .returning(versions.c.blob, versions.c.digest)
)
_REMOVE_ONE = _REMOVE_ALL.where(versions.c.number == bindparam("which"))
_NEXT_NUMBER = (
    update(models)
    .where(models.c.name == bindparam("model"))
    .values(last_version=models.c.last_version + 1)
    .returning(
        models.c.id,
        models.c.last_version,
        models.c.default_moves,
        exists().where(definitions.c.digest == bindparam("which")).label("has_definition"),
    )
)
_REMOVE_UNUSED_DEFINITION = delete(definitions).where(
    definitions.c.digest == bindparam("which"),
    ~exists().where(versions.c.digest == definitions.c.digest),
)


def find_model(connection: Connection, name: str) -> Row[Any]:
    if (model := connection.execute(_MODEL, {"name": name}).first()) is None:
        raise NotFound(f"there is no model {brief(name)}", "see GET /v1/models")
    return model


def plain(reference: Reference | None) -> Reference:
    if isinstance(reference, str) and reference.isdecimal() and len(reference) < 19:
        return int(reference)
    return DEFAULT if reference is None else reference


def find(connection: Connection, name: str, reference: Reference | None) -> Version:
    reference = plain(reference)
    query = _BY_NUMBER if isinstance(reference, int) else _BY_ALIAS
    if row := connection.execute(query, {"name": name, "reference": reference}).first():
        return Version._make(row)
    find_model(connection, name)
    kind = "version" if isinstance(reference, int) else "alias"
    raise NotFound(
        f"the model {brief(name)} has no {kind} {brief(reference)}",
        "name one of its versions" if reference == DEFAULT else "see its /versions",
    )


def find_all(
    connection: Connection, names: Collection[str], blobs: Collection[str]
) -> dict[tuple[str, Reference], Version]:
    """Give every alias of the models `names`, and by number the versions that have `blobs`."""
    found: dict[tuple[str, Reference], Version] = {}
    for *fields, alias in connection.execute(_ALL_ALIASED, {"names": list(names)}):
        version = Version._make(fields)
        found[version.name, alias] = found[version.name, version.number] = version
    for row in connection.execute(_ALL_WITH_FILES, {"blobs": list(blobs)}):
        found[row.name, row.number] = Version._make(row)
    return found


def definition_of(connection: Connection, digest: str) -> Definition:
    return Definition.from_json(
        connection.scalars(select(definitions.c.body).where(definitions.c.digest == digest)).one()
    )


def add(
    connection: Connection, name: str, definition: Definition, base: Version | None, **fields: Any
) -> Version:
    """Add the next version. With a `base`, its model must be the one that still has the name."""
    digest, now = definition.digest, time.time()
    taking = {"model": name, "which": digest, "updated_at": now}
    model = connection.execute(_NEXT_NUMBER, taking).first()
    if base and (model is None or model.id != base.model_id):
        raise Conflict(f"the model {brief(name)} was deleted meanwhile", "store it again")
    if model is None:
        new = {"id": uuid.uuid4().hex, "name": name, "last_version": 0, "default_moves": 0}
        connection.execute(insert(models), {**new, "updated_at": now})
        model = connection.execute(_NEXT_NUMBER, taking).one()
    if not model.has_definition:
        connection.execute(insert(definitions), {"digest": digest, "body": definition.to_json()})
    number = model.last_version
    row = {"model_id": model.id, "number": number, "digest": digest, "created_at": now}
    connection.execute(
        _ADD_VERSION, {**row, "parent": base and base.number, "prunable": False, **fields}
    )
    return Version(
        model.id, name, number, digest, fields["blob"], fields["optimizer"], model.default_moves
    )


def point(connection: Connection, version: Version, alias: str) -> None:
    owner, number = version.model_id, version.number
    if not connection.execute(
        _MOVE_ALIAS, {"owner": owner, "alias": alias, "number": number}
    ).rowcount:
        connection.execute(insert(aliases), {"model_id": owner, "name": alias, "number": number})
    connection.info[NEWS] = [version.name, alias, version]
    if alias == DEFAULT:
        moved = {"default_moves": version.default_moves + 1, "updated_at": time.time()}
        connection.execute(_UPDATE_MODEL, {"owner": owner, **moved})


def aliases_by_model(connection: Connection, model_ids: list[str]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {model_id: {} for model_id in model_ids}
    query = select(aliases).where(aliases.c.model_id.in_(model_ids)).order_by(aliases.c.name)
    for row in connection.execute(query):
        found[row.model_id][row.name] = row.number
    return found


def aliases_of(connection: Connection, model_id: str) -> dict[str, int]:
    return aliases_by_model(connection, [model_id])[model_id]


def remove_alias(connection: Connection, name: str, alias: str) -> None:
    if alias == DEFAULT:
        raise Conflict("the alias 'default' is what serves", "move it, or delete the model")
    version = find(connection, name, alias)
    connection.execute(delete(aliases).filter_by(model_id=version.model_id, name=alias))


def _remove(
    connection: Connection, query: Executable, in_use: str | None = None, **values: Any
) -> list[str]:
    """Remove versions, and give their files. A definition goes with the last that has it."""
    rows = connection.execute(query, values).all()
    for digest in {row.digest for row in rows} - {in_use}:
        connection.execute(_REMOVE_UNUSED_DEFINITION, {"which": digest})
    return [row.blob for row in rows]


def remove_version(connection: Connection, name: str, number: int) -> list[str]:
    version = find(connection, name, number)
    for alias, target in aliases_of(connection, version.model_id).items():
        if target == number:
            raise Conflict(f"version {number} has the alias {brief(alias)}", "move the alias first")
    return _remove(connection, _REMOVE_ONE, owner=version.model_id, which=number)


def remove_model(connection: Connection, model_id: str) -> list[str]:
    blobs = _remove(connection, _REMOVE_ALL, owner=model_id)
    connection.execute(delete(models).where(models.c.id == model_id))
    return blobs


_mine = (versions.c.model_id == bindparam("owner"), versions.c.prunable.is_(True))
_REMOVE_STALE = _REMOVE_ALL.where(
    versions.c.prunable.is_(True),
    versions.c.number
    < select(versions.c.number)
    .where(*_mine)
    .order_by(versions.c.number.desc())
    .limit(1)
    .offset(bindparam("newer", type_=BigInteger))
    .correlate(None)
    .scalar_subquery(),
    ~exists().where(
        aliases.c.model_id == versions.c.model_id, aliases.c.number == versions.c.number
    ),
    ~exists().where(
        jobs.c.state == "running",
        jobs.c.model_id == versions.c.model_id,
        jobs.c.base == versions.c.number,
    ),
)


def prune(connection: Connection, newest: Version, keep: int) -> list[str]:
    """Of the versions stored as prunable, keep the newest, and any that an alias or a job needs."""
    return _remove(connection, _REMOVE_STALE, newest.digest, owner=newest.model_id, newer=keep - 1)


def earlier_reply(connection: Connection, model_id: str, key: str | None) -> dict[str, Any] | None:
    if key is None:
        return None
    query = select(replies.c.body).filter_by(model_id=model_id, key=key)
    body: dict[str, Any] | None = connection.scalar(query)
    return body


def note_reply(
    connection: Connection, model_id: str, key: str | None, body: dict[str, Any]
) -> None:
    if key is not None:
        connection.execute(
            insert(replies),
            {"model_id": model_id, "key": key, "body": body, "created_at": time.time()},
        )
