"""The page's routes. Airflow guards none of a plugin's, so the whole app asks for access."""

from pathlib import Path
from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI, HTTPException, Query, Request
from fastapi.responses import FileResponse, JSONResponse

from sqlmesh_dag_generator.airflow.ui.records import read_loads, read_records
from sqlmesh_dag_generator.airflow.ui.summary import summary_of
from sqlmesh_dag_generator.common import times

_STATIC = Path(__file__).with_name("static")
_FILES = {file.name for file in _STATIC.iterdir()}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
}
#: The page shows what these hold.
_ENTITIES = (None, DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)

app = FastAPI(
    openapi_url=None,
    dependencies=[Depends(requires_access_dag("GET", entity)) for entity in _ENTITIES],
)


@app.get("/dags/{dag_id}/models")
def models(dag_id: str, request: Request, user: GetUserDep) -> JSONResponse:
    with create_session() as session:
        records = read_records(session, dag_id, lambda other: _may_read(other, request, user))
    return JSONResponse(summary_of(records, times.now()), headers=_HEADERS)


@app.get("/dags/{dag_id}/loads")
def loads(dag_id: str, model: Annotated[list[str], Query()]) -> JSONResponse:
    with create_session() as session:
        return JSONResponse(read_loads(session, dag_id, set(model)), headers=_HEADERS)


@app.get("/dags/{dag_id}/")
@app.get("/dags/{dag_id}/{name}")
def file(name: str = "page.html") -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404)
    return FileResponse(_STATIC / name, headers=_HEADERS)


def _may_read(dag_id: str, request: Request, user: Any) -> bool:
    about_it = Request({**request.scope, "path_params": {"dag_id": dag_id}})
    try:
        for entity in _ENTITIES:
            requires_access_dag("GET", entity)(about_it, user)
    except HTTPException:
        return False
    return True
