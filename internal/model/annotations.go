package model

import "sluice/internal/netutil"

// AnnotationPrefix begins the name of each of Sluice's annotations.
const AnnotationPrefix = "sluice/"

// The annotations. WeightAnnotation is for an EndpointSlice, and the others are for a Service.
const (
	FailoverAnnotation   = AnnotationPrefix + "failover"
	SplitAnnotation      = AnnotationPrefix + "traffic-split"
	AlgorithmAnnotation  = AnnotationPrefix + "algorithm"
	HashKeyAnnotation    = AnnotationPrefix + "hash-key"
	PortRangesAnnotation = AnnotationPrefix + "port-ranges"
	WeightAnnotation     = AnnotationPrefix + "weight"
)

// AnnotationNames lists all annotations.
var AnnotationNames = []string{FailoverAnnotation, SplitAnnotation, AlgorithmAnnotation, HashKeyAnnotation, PortRangesAnnotation, WeightAnnotation}

// The weights of an endpoint and of a split member.
const (
	DefaultWeight = 100
	MaxWeight     = 1000
)

// Annotations holds the parsed annotations of a Service or an EndpointSlice.
// A field has a meaning only if Present has its annotation, and is zero otherwise.
type Annotations struct {
	Present []string // the names of the valid ones
	Errors  []AnnotationError

	Failover   bool
	Split      []SplitMember
	Algorithm  Algorithm
	HashKey    HashKey
	PortRanges map[string]netutil.PortRange // by the name of the Service port
	Weight     uint16
}

// AnnotationError says why an annotation is ignored. Both fields are safe to print.
type AnnotationError struct{ Name, Message string }

// SplitMember is a Service that gets a share of another's connections. It is in the same namespace.
type SplitMember struct {
	Service string
	Weight  uint16
}
