#!/bin/sh
# Installed as iptables-save and ip6tables-save. Runs the back end that has the chains of kubelet, kube-proxy or Sluice.
program=${0##*/}
for backend in nft legacy; do
  case $("${program%-save}-$backend-save" 2>/dev/null) in
  *:KUBE-* | *:SLUICE-*) exec "${program%-save}-$backend-save" "$@" ;;
  esac
done
exec "${program%-save}-nft-save" "$@"
