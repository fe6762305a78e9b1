//go:build linux

package nfnetlink

var ReplyTimeout = &replyTimeout
