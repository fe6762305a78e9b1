// Package packaging tests a release as operators meet it: the binary beside a
// stock kube-proxy and kubeadm, the image, and the files of deploy/.
package packaging
