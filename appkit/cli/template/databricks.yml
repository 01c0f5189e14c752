# Deploy with:
#   export BUNDLE_VAR_lakebase_branch=projects/PROJECT/branches/BRANCH
#   databricks bundle deploy && databricks bundle run app
bundle:
  name: @NAME@

variables:
  serving_endpoint:
    description: The model of agents that name none.
    default: databricks-claude-sonnet-4-5
  lakebase_branch:
    description: Where threads are kept, as projects/PROJECT/branches/BRANCH.
  lakebase_database:
    description: The id of a database in that branch.
    default: databricks-postgres

resources:
  apps:
    app:
      name: ${bundle.name}
      source_code_path: .
      # What plugin tools may do in the user's name. Remove those that no agent needs.
      user_api_scopes: [sql, files, genie]
      resources:
        - name: serving-endpoint
          serving_endpoint:
            name: ${var.serving_endpoint}
            permission: CAN_QUERY
        - name: postgres
          postgres:
            branch: ${var.lakebase_branch}
            database: ${var.lakebase_branch}/databases/${var.lakebase_database}
            permission: CAN_CONNECT_AND_CREATE

targets:
  default:
    default: true
