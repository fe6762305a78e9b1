# The machine that Sluice runs on, by its host name or --hostname-override.
# In nftables mode, node ports open on its address.
apiVersion: v1
kind: Node
metadata:
  name: node
status:
  addresses:
  - type: InternalIP
    address: 192.0.2.11
