// Package e2e runs the documented commands, under traffic, in a cluster of three nodes with real kubelets,
// containerd, CNI plugins and CoreDNS. The cluster lives in namespaces and cgroups that end with the test,
// and has no route out. Run it with "make test-cluster"; the build tag e2e keeps it out of "make test".
package e2e
