# How Databricks Apps starts this project. The names after valueFrom are in databricks.yml.
command: ["python", "-m", "appkit", "serve"]

health_check:
  path: /ready

env:
  - name: DATABRICKS_SERVING_ENDPOINT_NAME
    valueFrom: serving-endpoint
  - name: LAKEBASE_ENDPOINT
    valueFrom: postgres
