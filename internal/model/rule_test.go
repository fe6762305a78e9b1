package model

import (
	"reflect"
	"testing"
	"unsafe"
)

// forEachLeafField calls visit for every scalar and slice in value, at any depth.
func forEachLeafField(path string, value reflect.Value, visit func(string, reflect.Value)) {
	switch value.Kind() {
	case reflect.Struct:
		for i := range value.NumField() {
			forEachLeafField(path+"."+value.Type().Field(i).Name, value.Field(i), visit)
		}
	case reflect.Array:
		for i := range value.Len() {
			forEachLeafField(path, value.Index(i), visit)
		}
	default:
		visit(path, value)
	}
}

func TestRuleEqualComparesEveryField(t *testing.T) {
	var rule ForwardingRule
	forEachLeafField("ForwardingRule", reflect.ValueOf(&rule).Elem(), func(path string, field reflect.Value) {
		switch field.Kind() {
		case reflect.Bool:
			field.SetBool(true)
		case reflect.String:
			field.SetString("x")
		case reflect.Slice:
			field.Set(reflect.MakeSlice(field.Type(), 1, 1))
		default:
			field.Set(reflect.ValueOf(1).Convert(field.Type()))
		}
		if rule.Equal(&ForwardingRule{}) || !rule.Equal(new(rule)) {
			t.Errorf("Equal does not compare %s", path)
		}
		field.SetZero()
	})
}

func TestFrontendAndRuleFitTheirSizeClasses(t *testing.T) {
	if frontendSize, ruleSize := unsafe.Sizeof(Frontend{}), unsafe.Sizeof(ForwardingRule{}); frontendSize > 48 || ruleSize > 240 {
		t.Errorf("Frontend has %d bytes and ForwardingRule %d, expected at most 48 and 240", frontendSize, ruleSize)
	}
}
