# For openapi-python-client.
project_name_override: gradwire-client
package_name_override: gradwire_client
literal_enums: true
