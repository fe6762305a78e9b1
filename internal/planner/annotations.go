package planner

import (
	"slices"

	"sluice/internal/model"
)

// noAnnotations stands for the annotations of an object that has none.
var noAnnotations = &model.Annotations{}

func (c *Config) allowsAnnotation(name string) bool {
	return c.AllowedAnnotations == nil || slices.Contains(c.AllowedAnnotations, name)
}

// usesAnnotation reports whether an object has a valid annotation that the operator allows. annotations may be nil.
func (c *Config) usesAnnotation(annotations *model.Annotations, name string) bool {
	return annotations != nil && slices.Contains(annotations.Present, name) && c.allowsAnnotation(name)
}

// getAnnotation returns a Service's annotations if the named one is in use, and otherwise those of a plain Service.
func (c *Config) getAnnotation(service *model.Service, name string) *model.Annotations {
	if service != nil && c.usesAnnotation(service.Annotations, name) {
		return service.Annotations
	}
	return noAnnotations
}

func (c *Config) getSplit(service *model.Service) []model.SplitMember {
	return c.getAnnotation(service, model.SplitAnnotation).Split
}

func (c *Config) hasPortRanges(service *model.Service) bool {
	return c.usesAnnotation(service.Annotations, model.PortRangesAnnotation)
}

func (c *Config) getWeight(slice *model.EndpointSlice) uint16 {
	if c.usesAnnotation(slice.Annotations, model.WeightAnnotation) {
		return slice.Annotations.Weight
	}
	return model.DefaultWeight
}

func (c *Config) hasFailover(service *model.Service) bool {
	if c.usesAnnotation(service.Annotations, model.FailoverAnnotation) {
		return service.Annotations.Failover
	}
	return c.Failover
}

// reportIgnoredAnnotations warns of each annotation of an object that has no effect. location names the object, unless it is the Service.
func (b *serviceBuilder) reportIgnoredAnnotations(annotations *model.Annotations, location string) {
	if annotations == nil {
		return
	}
	for _, failure := range annotations.Errors {
		reason := "InvalidAnnotation"
		if failure.Name == model.FailoverAnnotation {
			reason = "InvalidFailoverAnnotation"
		}
		b.warnings.add(reason, "the annotation %s%s is ignored: %s", failure.Name, location, failure.Message)
	}
	for _, name := range annotations.Present {
		if !b.allowsAnnotation(name) {
			b.warnings.add("AnnotationNotAllowed", "the annotation %s%s is ignored: it is not in --allowed-annotations", name, location)
		}
	}
}

// selectAlgorithm falls back to the default, with a warning, where the data plane lacks the Service's algorithm.
func (b *serviceBuilder) selectAlgorithm() (model.Algorithm, model.HashKey) {
	switch algorithm := b.getAnnotation(b.service, model.AlgorithmAnnotation).Algorithm; {
	case algorithm == model.ConsistentHash && b.Capabilities.HasConsistentHash:
		return algorithm, b.getAnnotation(b.service, model.HashKeyAnnotation).HashKey
	case algorithm == model.LeastConnections && b.Capabilities.HasLeastConnections:
		return algorithm, 0
	case algorithm != model.Random:
		b.warnings.add("UnsupportedAlgorithm", "this proxy mode does not support the algorithm %s, and uses %s", algorithm, model.Random)
	}
	return model.Random, 0
}
