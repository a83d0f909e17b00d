"""A minimal python-telegram-bot program that echoes each message."""

import sys

from telegram.ext import Application, MessageHandler, filters


async def echo_message(update, context):
    await update.message.reply_text(update.message.text)


url, token = sys.argv[1:]
application = Application.builder().token(token).base_url(f"{url}/bot").build()
application.add_handler(MessageHandler(filters.TEXT, echo_message))
application.run_polling()
