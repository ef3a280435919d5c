"""The pages' routes. Each needs a login, and each about a DAG needs the right to read it."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse

from sqlmesh_dag_generator.airflow.ui.model import action_preview, lineage_page, model_page
from sqlmesh_dag_generator.airflow.ui.overview import overview
from sqlmesh_dag_generator.airflow.ui.rights import Rights
from sqlmesh_dag_generator.airflow.ui.summary import DagStatus, recent_loads, summary_of

_STATIC = Path(__file__).with_name("static")
_FILES = {file.name for file in _STATIC.iterdir()}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
}
#: Airflow's own name for all DAGs. Its page leaves out those that the user may not read.
_ALL = "~"


def _rights(request: Request, user: GetUserDep) -> Rights:
    rights, dag_id = Rights(request, user), request.path_params.get("dag_id", _ALL)
    if dag_id != _ALL and not rights.may_read(dag_id):
        raise HTTPException(403, "Forbidden")
    return rights


User = Annotated[Rights, Depends(_rights)]
Millis = Annotated[int, Query(ge=0, le=2**47)]
app = FastAPI(openapi_url=None, dependencies=[Depends(_rights)])


def _answer(make: Callable[[Any], Any]) -> JSONResponse:
    with create_session() as session:
        return JSONResponse(make(session), headers=_HEADERS)


@app.get("/dags/~/overview")
def all_dags(rights: User) -> JSONResponse:
    return _answer(lambda session: overview(session, rights))


@app.get("/dags/{dag_id}/models")
def models(dag_id: str, rights: User) -> JSONResponse:
    return _answer(lambda session: summary_of(DagStatus(session, dag_id, rights)))


@app.get("/dags/{dag_id}/loads")
def loads(dag_id: str, rights: User, row: Annotated[list[str], Query()]) -> JSONResponse:
    return _answer(lambda session: recent_loads(session, dag_id, set(row), rights))


@app.get("/dags/{dag_id}/model")
def one_model(dag_id: str, rights: User, task: str = "", model: str = "") -> JSONResponse:
    return _answer(lambda session: model_page(session, dag_id, rights, task, model))


@app.get("/dags/{dag_id}/lineage")
def lineage(dag_id: str, rights: User, model: str, column: str) -> JSONResponse:
    return _answer(lambda session: lineage_page(session, dag_id, rights, model, column))


@app.get("/dags/{dag_id}/preview")
def preview(
    dag_id: str,
    rights: User,
    row: str,
    action: Literal["restate", "fill"],
    start: Millis,
    end: Millis,
) -> JSONResponse:
    return _answer(lambda s: action_preview(s, dag_id, rights, row, action, (start, end)))


@app.get("/dags/{dag_id}/")
def page() -> FileResponse:
    return file("page.html")


@app.get("/static/{name}")
def file(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_STATIC / name, headers=_HEADERS)
