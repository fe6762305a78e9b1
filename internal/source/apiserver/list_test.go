package apiserver

import (
	"bytes"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
)

func encodeList(t testing.TB, names ...string) []byte {
	list := &corev1.ServiceList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceList"},
		ListMeta: metav1.ListMeta{ResourceVersion: "42"},
	}
	for _, name := range names {
		list.Items = append(list.Items, corev1.Service{ObjectMeta: metav1.ObjectMeta{Name: name}})
	}
	var encoded bytes.Buffer
	if err := protobuf.NewSerializer(nil, nil).Encode(list, &encoded); err != nil {
		t.Fatal(err)
	}
	return encoded.Bytes()
}

func decodeList(encoded []byte) (version string, names []string, err error) {
	var metadata metav1.ListMeta
	err = readList(bytes.NewReader(encoded), metadata.Unmarshal, func(item []byte) error {
		var service corev1.Service
		err := service.Unmarshal(item)
		names = append(names, service.Name)
		return err
	})
	return metadata.ResourceVersion, names, err
}

func TestListIsReadWholeOrNotAtAll(t *testing.T) {
	expected := []string{"a", "b", "c"}
	encoded := encodeList(t, expected...)
	for length := range len(encoded) + 1 {
		version, names, err := decodeList(encoded[:length])
		if err == nil && (version != "42" || !slices.Equal(names, expected)) {
			t.Errorf("%d of %d bytes passed for version %q with %v", length, len(encoded), version, names)
		}
		if err != nil && length == len(encoded) {
			t.Error(err)
		}
	}
}

func TestListInAnotherFormatIsRefused(t *testing.T) {
	if _, _, err := decodeList([]byte(`{"kind":"ServiceList","items":[]}`)); err == nil {
		t.Error("JSON passed for an empty list")
	}
}

func FuzzList(f *testing.F) {
	f.Add(encodeList(f, "a", "b"))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		if _, names, _ := decodeList(encoded); len(names) > len(encoded)/2 {
			t.Errorf("%d items from %d bytes", len(names), len(encoded))
		}
	})
}
