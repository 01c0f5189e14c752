"""MLflow as Databricks hosts it. Bodies are parsed with MLflow's own protobuf definitions."""

import asyncio
import json
import os
import re
import uuid
from collections import defaultdict

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.field_mask_pb2 import FieldMask
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.standin.workspace import WHO

CLASSIC, IN_CATALOG = "101", "202"
PLACE = "main.traces.app"
SPANS_TABLE = f"{PLACE}_otel_spans"
SIGNATURE = "sig=a%2Fb%3D%7e"
RUN_ID = "0123456789abcdef0123456789abcdef"
TAGS = {
    CLASSIC: {},
    IN_CATALOG: {
        "mlflow.experiment.databricksTraceDestinationPath": PLACE,
        "mlflow.experiment.databricksTraceSpanStorageTable": SPANS_TABLE,
    },
}


def require(condition, message, error=web.HTTPBadRequest, code="INVALID_PARAMETER_VALUE"):
    if not condition:
        body = json.dumps({"error_code": code, "message": message})
        raise error(text=body, content_type="application/json")


def exists(condition, what):
    require(condition, f"{what} does not exist.", web.HTTPNotFound, "RESOURCE_DOES_NOT_EXIST")


class Mlflow:
    def __init__(self):
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        from mlflow.entities import Span
        from mlflow.protos import databricks_tracing_pb2, service_pb2

        self._span = Span
        self.v3, self.v4 = service_pb2, databricks_tracing_pb2
        self.infos = {}  # by the id that clients know
        self.spans = {}  # as MLflow reads them, likewise
        self.batches = 0  # requests of OTLP
        self.cloud = "AWS_PRESIGNED_URL"  # where a classic experiment's files are
        self.outage = False
        self.poison = None  # bytes for which a whole batch is refused
        self._created = set()  # empty files in Azure's Data Lake
        self.assessments = defaultdict(list)
        self.links = []
        self.metrics = {}
        self.run = None
        self.warehouses = set()
        self.missed = asyncio.Event()  # feedback came in an outage, or for an unknown trace
        self.answering = asyncio.Event()  # clear it, and a new assessment is kept but unanswered
        self.answering.set()
        self.open = asyncio.Event()  # clear it, and new traces hang
        self.open.set()
        self.forbidden = None  # a part of the paths that get 403
        self._changed = asyncio.Event()

    async def until(self, condition):
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def whole(self, trace_id):
        await self.until(lambda: trace_id in self.infos and trace_id in self.spans)
        return self.infos[trace_id]

    def routes(self):
        v2, v3, v4 = "/api/2.0/mlflow", "/api/3.0/mlflow/traces", "/api/4.0/mlflow/traces"
        return [
            web.get(f"{v2}/experiments/get", self.experiment),
            web.post(f"{v2}/runs/create", self.create_run),
            web.post(f"{v2}/runs/log-batch", self.log_batch),
            web.post(f"{v2}/runs/update", self.update_run),
            web.post(f"{v2}/traces/link-to-run", self.link),
            web.post(v3, self.start_trace),
            web.get(v2 + "/traces/{id}/credentials-for-data-upload", self.upload_address),
            web.route("*", "/.well-known/storage/{id}", self.upload),  # signed, so needs no login
            web.get(v3 + "/{id}", self.trace_info),
            web.get(v4 + "/{place}/{id}/info", self.trace_info),
            web.post(v3 + "/{id}/assessments", self.assess),
            web.post("/api/2.0/otel/v1/traces", self.otlp),
            web.post(v4 + "/{place}/link-to-run/batchCreate", self.link_in_catalog),
            web.post(v4 + "/{place}/{id}/info", self.start_trace_in_catalog),
            web.post(v4 + "/{place}/{id}/assessments", self.assess_in_catalog),
            web.patch(v4 + "/{place}/{id}/assessments/{which}", self.reassess_in_catalog),
            web.delete(v4 + "/{place}/{id}/assessments/{which}", self.unassess_in_catalog),
        ]

    async def experiment(self, request):
        name = request.query["experiment_id"]
        exists(name in TAGS, f"Experiment {name}")
        tags = [{"key": key, "value": value} for key, value in TAGS[name].items()]
        return web.json_response({"experiment": {"experiment_id": name, "tags": tags}})

    async def create_run(self, request):
        body = await self._parse(request, self.v3.CreateRun)
        exists(body.experiment_id in TAGS, f"Experiment {body.experiment_id}")
        self.run = {"status": "RUNNING", "tags": {tag.key: tag.value for tag in body.tags}}
        return web.json_response({"run": {"info": {"run_id": RUN_ID}}})

    async def log_batch(self, request):
        body = await self._parse(request, self.v3.LogBatch)
        self.metrics |= {metric.key: metric.value for metric in body.metrics}
        return web.json_response({})

    async def update_run(self, request):
        body = await self._parse(request, self.v3.UpdateRun)
        self.run["status"] = self.v3.RunStatus.Name(body.status)
        return web.json_response({})

    async def link(self, request):
        body = await self._parse(request, self.v3.LinkTracesToRun)
        return self._link(body.trace_ids, "tr-", "")

    async def link_in_catalog(self, request):
        body = await self._parse(request, self.v4.BatchLinkTraceToRun)
        require(body.location_id == request.match_info["place"] == PLACE, "Wrong location.")
        return self._link(body.trace_ids, "", f"trace:/{PLACE}/")

    async def start_trace(self, request):
        info = (await self._parse(request, self.v3.StartTraceV3)).trace.trace_info
        await self.open.wait()
        require(info.trace_location.mlflow_experiment.experiment_id == CLASSIC, "Wrong location.")
        require(all(len(value) <= 250 for value in info.trace_metadata.values()), "Too long.")
        folder = f"dbfs:/databricks/mlflow-tracking/{CLASSIC}/{info.trace_id}/artifacts"
        info.tags["mlflow.artifactLocation"] = folder
        self._keep(self.infos, info.trace_id, info)
        return web.json_response({"trace": {"trace_info": json_format.MessageToDict(info)}})

    async def upload_address(self, request):
        exists(request.match_info["id"] in self.infos, "The trace")
        url = request.url.origin() / ".well-known/storage" / request.match_info["id"]
        credential = {"type": self.cloud, "signed_uri": f"{url}?{SIGNATURE}"}
        if self.cloud == "AWS_PRESIGNED_URL":
            credential["headers"] = [{"name": "x-amz-server-side-encryption", "value": "AES256"}]
        return web.json_response({"credential_info": credential})

    async def upload(self, request):
        trace_id, headers = request.match_info["id"], request.headers
        require("Authorization" not in headers, "Only one way to log in is allowed.")
        path, _, extra = request.raw_path.partition(f"?{SIGNATURE}")
        require("?" not in path and "Content-Type" not in headers, "The signature does not match.")
        if self.cloud == "AZURE_ADLS_GEN2_SAS_URI":
            if (request.method, extra) == ("PUT", "&resource=file"):
                require(not await request.read(), "Content-Length must be 0.")
                self._created.add(trace_id)
                return web.Response(status=201)
            exists(trace_id in self._created, "The path")
            expected = "PATCH", "&action=append&position=0&flush=true"
        else:
            expected = "PUT", ""
        require((request.method, extra) == expected, "Unsupported operation.")
        is_blob = headers.get("x-ms-blob-type") == "BlockBlob"
        require(is_blob == (self.cloud == "AZURE_SAS_URI"), "x-ms-blob-type is wrong.")
        is_encrypted = "x-amz-server-side-encryption" in headers
        require(is_encrypted == (self.cloud == "AWS_PRESIGNED_URL"), "A signed header is missing.")
        spans = json.loads(await request.content.read())["spans"]
        self._keep(self.spans, trace_id, [self._span.from_dict(span) for span in spans])
        return web.Response()

    async def otlp(self, request):
        require(not self.outage, "Down.", web.HTTPServiceUnavailable, "TEMPORARILY_UNAVAILABLE")
        require(request[WHO] == "app", "No permission.", web.HTTPForbidden, "PERMISSION_DENIED")
        require(request.content_type == "application/x-protobuf", "Send protobuf.")
        require(request.headers.get("X-Databricks-UC-Table-Name") == SPANS_TABLE, "Wrong table.")
        data = await request.content.read()
        require(len(data) <= 10 << 20, "The batch is over 10 MiB.")
        require(not (self.poison and self.poison in data), "A span cannot be stored.")
        self.batches += 1
        for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
            for sent in (span for scope in resource.scope_spans for span in scope.spans):
                span = self._span.from_otel_proto(sent, PLACE)
                self._keep(self.spans, span.trace_id, [*self.spans.get(span.trace_id, ()), span])
        return web.json_response({})

    async def start_trace_in_catalog(self, request):
        info = await self._parse(request, self.v4.TraceInfo)
        self._keep(self.infos, self._catalog_id(request, info), info)
        return web.json_response(json_format.MessageToDict(info))

    async def trace_info(self, request):
        place, bare = request.match_info.get("place"), request.match_info["id"]
        trace_id = f"trace:/{place}/{bare}" if place else bare
        self._take_feedback(trace_id)
        if place:
            self.warehouses.add(request.query.get("sql_warehouse_id"))
        reply = (self.v4.GetTraceInfo if place else self.v3.GetTraceInfoV3).Response()
        reply.trace.trace_info.CopyFrom(self.infos[trace_id])
        reply.trace.trace_info.assessments.extend(self.assessments[trace_id])
        return web.json_response(json_format.MessageToDict(reply, preserving_proto_field_name=True))

    async def assess(self, request):
        assessment = (await self._parse(request, self.v3.CreateAssessment)).assessment
        require(assessment.trace_id == request.match_info["id"], "The trace ids differ.")
        return self._assess(assessment.trace_id, assessment)

    async def assess_in_catalog(self, request):
        assessment = await self._parse(request, self.v4.Assessment)
        self.warehouses.add(request.query.get("sql_warehouse_id"))
        reply = self._assess(self._catalog_id(request, assessment), assessment)
        await self.answering.wait()
        return reply

    async def reassess_in_catalog(self, request):
        new = await self._parse(request, self.v4.Assessment)
        old = self._assessment(self._catalog_id(request, new), request)
        require(new.assessment_id == old.assessment_id, "The assessment ids differ.")
        FieldMask(paths=request.query["update_mask"].split(",")).MergeMessage(new, old, True)
        self._changed.set()
        return web.json_response(json_format.MessageToDict(old, preserving_proto_field_name=True))

    async def unassess_in_catalog(self, request):
        trace_id = "trace:/{place}/{id}".format(**request.match_info)
        self.assessments[trace_id].remove(self._assessment(trace_id, request))
        self._changed.set()
        return web.json_response({})

    def _assessment(self, trace_id, request):
        known = {each.assessment_id: each for each in self.assessments[trace_id]}
        exists(request.match_info["which"] in known, "The assessment")
        return known[request.match_info["which"]]

    async def _parse(self, request, message):
        allowed = request[WHO] == "app" and not (self.forbidden and self.forbidden in request.path)
        require(allowed, "No permission.", web.HTTPForbidden, "PERMISSION_DENIED")
        try:
            body = json_format.Parse(await request.text(), message())
        except json_format.ParseError as error:
            require(False, str(error), code="MALFORMED_REQUEST")
        exists(getattr(body, "run_id", RUN_ID) == RUN_ID, "The run")
        return body

    def _catalog_id(self, request, body):
        at = body.trace_location.uc_table_prefix
        place = f"{at.catalog_name}.{at.schema_name}.{at.table_prefix}"
        require(place == request.match_info["place"] == PLACE, "Wrong location.")
        require(body.trace_id == request.match_info["id"], "The trace ids differ.")
        return f"trace:/{PLACE}/{body.trace_id}"

    def _take_feedback(self, trace_id):
        if self.outage or trace_id not in self.infos:
            self.missed.set()
        require(not self.outage, "Down.", web.HTTPInternalServerError, "INTERNAL_ERROR")
        exists(trace_id in self.infos, "The trace")

    def _assess(self, trace_id, assessment):
        require(re.fullmatch(r"[\w-]+", assessment.assessment_name, re.ASCII), "Bad name.")
        self._take_feedback(trace_id)
        assessment.assessment_id = f"a-{uuid.uuid4().hex}"
        self.assessments[trace_id].append(assessment)
        self._changed.set()
        made = json_format.MessageToDict(assessment, preserving_proto_field_name=True)
        return web.json_response(made if trace_id.startswith("trace:") else {"assessment": made})

    def _link(self, ids, form, prefix):
        require(len(ids) <= 100, "At most 100 traces.")
        require(all(re.fullmatch(form + "[0-9a-f]{32}", one) for one in ids), "Bad trace id.")
        self.links += [prefix + one for one in ids]
        return web.json_response({})

    def _keep(self, table, trace_id, value):
        table[trace_id] = value
        self._changed.set()
